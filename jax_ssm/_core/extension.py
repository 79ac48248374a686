"""Loads the compiled kernels, registers them with XLA, and calls them."""

import importlib
import os
import re
from collections.abc import Mapping
from types import ModuleType

import jax
import numpy as np
from jax import Array

from jax_ssm._core.call import Arrays


def target(handler: str) -> str:
    """A handler's name among XLA's custom calls."""
    return f"jax_ssm_{handler}"


def _stages() -> tuple[str, ...]:
    """The stages in which XLA calls a handler. In the first it loads its kernels, as `ffi/common/call.h` explains."""
    # Before JAX 0.11 this flag is off by default. With it on, XLA aborts if a call that it has fused has that stage.
    fuses_slices = re.search(r"--xla_gpu_enable_dynamic_slice_fusion(?!=([Ff]alse|0))", os.environ.get("XLA_FLAGS", ""))
    return ("execute",) if fuses_slices and jax.__version_info__ < (0, 11) else ("initialize", "execute")


def _load() -> tuple[ModuleType | None, str | None]:
    try:
        kernels = importlib.import_module("jax_ssm._kernels")
    except ModuleNotFoundError:
        return None, "jax_ssm was installed without its kernels (reinstall it on Linux, with JAX_SSM_CUDA unset)"
    except ImportError as error:
        return None, f"the kernels failed to load ({error})"
    for handler, capsule in kernels.handlers().items():
        jax.ffi.register_ffi_target(target(handler), dict.fromkeys(_stages(), capsule), platform="CUDA")
    return kernels, None


KERNELS, ABSENCE = _load()  # the module, or why there is none


def portable_only() -> bool:
    """Whether the user has asked for the kernels that run on every card, even where Hopper's could."""
    return os.environ.get("JAX_SSM_PORTABLE") == "1"


def call_handler(
    handler: str,
    operands: Mapping[str, Array | None],
    results: Mapping[str, jax.ShapeDtypeStruct | None],
    *,
    in_place: tuple[str, ...] = (),
    **attributes: bool | int | float,
) -> Arrays:
    """Emits one custom call. `ffi/common/call.h` is its other side.

    Args:
      handler: The name that the handler is registered by.
      operands: Buffers to read; None is absent.
      results: Buffers to write, scratch too; None is absent.
      in_place: Names whose result, if both are present, is written over their operand.
      **attributes: Static values. Their Python types decide between `flag`, `integer` and `real` on the other side.
    """
    ins = {name: x for name, x in operands.items() if x is not None}
    outs = {name: y for name, y in results.items() if y is not None}
    aliases = {list(ins).index(name): list(outs).index(name) for name in in_place if name in ins and name in outs}
    scalars = {bool: np.bool_, int: np.int64, float: np.float64}
    ys = jax.ffi.ffi_call(target(handler), list(outs.values()), input_output_aliases=aliases)(
        *ins.values(),
        operands="".join(f"{name} " for name in ins),
        results="".join(f"{name} " for name in outs),
        in_place="".join(f"{list(ins)[i]} " for i in aliases),
        portable=np.bool_(portable_only()),
        **{name: scalars[type(value)](value) for name, value in attributes.items()},
    )
    return dict(zip(outs, ys, strict=True))
