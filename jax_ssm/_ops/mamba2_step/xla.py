"""`mixer_step` and `layer_step` in `jax.numpy`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._ops.fused_step import convolve
from jax_ssm._ops.project import xla as project
from jax_ssm._ops.project.pair import between, named
from jax_ssm._ops.ssd import xla as ssd

_SCAN_ONLY = ("dt", "D", "dt_bias", "state", "step_size")


def mixer(*, A_log: Array, conv_state: Array, **arguments: Any) -> Arrays:
    """The convolution and then the scan, with `B` and `C` repeated for each head. It never defers a write."""
    backlog = {name: arguments.pop(name) for name in ("backlog", "behind", "defers") if name in arguments}
    untouched = {"backlog": backlog["backlog"]} if backlog else {}
    scan_only = {name: arguments.pop(name) for name in _SCAN_ONLY if name in arguments}
    (x, B, C), conv_state, options = convolve("xBC", conv_state, **arguments)
    A = -jnp.exp(A_log.astype(at_least_float32(A_log.dtype)))
    return ssd.forward(x=x, A=A, B=B, C=C, **scan_only, **options) | {"conv_state": conv_state} | untouched


def layer(
    *,
    x: Array,
    inward: project.Settings,
    outward: project.Settings,
    mix: Callable[..., Arrays] = mixer,
    **arguments: Any,
) -> Arrays:
    """The names of the projections' operands start with "in_" and "out_". The other arguments are the mixer's."""
    z, *parts = project.forward(x=x, settings=inward, **named("in_", arguments)).values()
    shapes = mixer_shapes(x, arguments)
    tokens = {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
    results = mix(**tokens, **between(arguments))
    y = project.forward(x=results["y"].reshape(z.shape), gate=z, settings=outward, **named("out_", arguments))["y0"]
    return results | {"y": y}


def mixer_shapes(x: Array, operands: Arrays) -> dict[str, tuple[int, ...]]:
    """Of what the input projections give the mixer."""
    shapes = {name: operands[f"{name}_kernel"].shape[1:] for name in "xBC"} | {"dt": operands["A_log"].shape}
    return {name: (*x.shape[:2], *shape) for name, shape in shapes.items()}
