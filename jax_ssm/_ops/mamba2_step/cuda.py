"""The operands and scratch of the handlers in `ffi/mamba2_step`."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._core.sequences.cuda import kernel_operands
from jax_ssm._ops import matrix_state
from jax_ssm._ops.mamba2_step import xla
from jax_ssm._ops.project import cuda as project
from jax_ssm._ops.project.xla import Settings
from jax_ssm._ops.step_size import StepSize

_MAX_WIDTH = 8
_STATES = ("state", "conv_state")


def obstacle(sizes: Mapping[str, int]) -> str | None:
    if sizes["k"] > _MAX_WIDTH:
        return f"k is {sizes['k']}, past the kernel's limit of {_MAX_WIDTH}"
    return matrix_state.obstacle(sizes)


def mixer(wanted: Types, *, step_size: StepSize, reverse: bool, **operands: Array) -> Arrays:
    y = jax.ShapeDtypeStruct(operands["x"].shape, operands["x"].dtype)
    return call_handler(
        "mamba2_step_mixer",
        kernel_operands(operands, reverse),
        {"y": y, **_states_like(operands)},
        in_place=_STATES,
        reverse=reverse,
        **step_size._asdict(),
    )


def serves(operands: Arrays, inward: Settings, outward: Settings) -> bool:
    """Whether the kernel of the projections is made for both."""
    x = operands["x"]
    mixed: Any = jax.ShapeDtypeStruct((*x.shape[:2], len(operands["out_kernel0"])), inward.dtype)
    first, last = xla.named("in_", operands) | {"x": x}, xla.named("out_", operands) | {"x": mixed}
    return project.serves(first, inward) and project.serves(last, outward)


def layer(
    wanted: Types, *, inward: Settings, outward: Settings, step_size: StepSize, reverse: bool, **operands: Array
) -> Arrays:
    if not serves(operands, inward, outward):  # `vmap` has folded its axis into the rows
        mix = functools.partial(mixer, wanted, step_size=step_size, reverse=reverse)
        return xla.layer(**operands, inward=inward, outward=outward, mix=mix)
    x = operands.pop("x")
    shapes = xla.mixer_shapes(x, operands)
    shapes |= dict.fromkeys(("z", "mixed"), shapes["x"])
    scratch = {name: jax.ShapeDtypeStruct(shape, inward.dtype) for name, shape in shapes.items()}
    return call_handler(
        "mamba2_step_layer",
        kernel_operands(operands, reverse) | {"in_x": x},
        {"y": wanted.get("y", jax.ShapeDtypeStruct(x.shape, x.dtype)), **_states_like(operands), **scratch},
        in_place=_STATES,
        reverse=reverse,
        **step_size._asdict(),
        **project.attributes(inward, "in_"),
        **project.attributes(outward, "out_"),
    )


def _states_like(operands: Arrays) -> Types:
    """The kernel always writes both states, since it updates them where they lie."""
    return {name: jax.ShapeDtypeStruct(operands[name].shape, operands[name].dtype) for name in _STATES}
