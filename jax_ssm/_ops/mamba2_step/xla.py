"""`mixer_step` and `layer_step` in `jax.numpy`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import at_least_float32, widest
from jax_ssm._ops.conv import xla as conv
from jax_ssm._ops.project import xla as project
from jax_ssm._ops.ssd import xla as ssd

_SCAN_ONLY = ("dt", "D", "dt_bias", "state", "step_size")


def mixer(*, x: Array, B: Array, C: Array, A_log: Array, conv_state: Array, **options: Any) -> Arrays:
    """The convolution and then the scan, with `B` and `C` repeated for each head."""
    (b, t, h, p), (g, n) = x.shape, B.shape[2:]
    d = h * (p + 2 * n)

    def joined(x: Array, B: Array, C: Array) -> Array:
        parts = [x, B.repeat(h // g, axis=-2), C.repeat(h // g, axis=-2)]
        return jnp.concatenate([part.astype(widest(*parts)) for part in parts], axis=-1).reshape(*x.shape[:-2], d)

    weight = joined(*(options.pop(f"{part}_kernel") for part in "xBC"))
    bias = joined(*(options.pop(f"{part}_bias") for part in "xBC")) if "x_bias" in options else None
    scan_only = {name: options.pop(name) for name in _SCAN_ONLY if name in options}
    window = conv_state.reshape(*conv_state.shape[:-2], d)
    convolved = conv.forward(x=joined(x, B, C), weight=weight, bias=bias, silu=True, start=0, state=window, **options)
    x, B, C = jnp.split(convolved["y"].reshape(b, t, h, p + 2 * n), [p, p + n], axis=-1)
    A = -jnp.exp(A_log.astype(at_least_float32(A_log.dtype)))
    scanned = ssd.forward(x=x, A=A, B=B, C=C, **scan_only, **options)
    return scanned | {"conv_state": convolved["state"].reshape(conv_state.shape)}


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
    results = mix(
        **tokens, **{name: value for name, value in arguments.items() if not name.startswith(("in_", "out_"))}
    )
    y = project.forward(x=results["y"].reshape(z.shape), gate=z, settings=outward, **named("out_", arguments))["y0"]
    return results | {"y": y}


def named(prefix: str, arguments: dict[str, Any]) -> Arrays:
    return {name.removeprefix(prefix): x for name, x in arguments.items() if name.startswith(prefix)}


def mixer_shapes(x: Array, operands: Arrays) -> dict[str, tuple[int, ...]]:
    """Of what the input projections give the mixer."""
    shapes = {name: operands[f"{name}_kernel"].shape[1:] for name in "xBC"} | {"dt": operands["A_log"].shape}
    return {name: (*x.shape[:2], *shape) for name, shape in shapes.items()}
