"""`mixer_step` in `jax.numpy`: the convolution and then the scan, with `B` and `C` repeated for each head."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._ops.conv import xla as conv
from jax_ssm._ops.ssd import xla as ssd

_SCAN_ONLY = ("dt", "D", "dt_bias", "state", "step_size")


def forward(*, x: Array, B: Array, C: Array, A_log: Array, conv_state: Array, **options: Any) -> Arrays:
    (b, t, h, p), (g, n) = x.shape, B.shape[2:]
    d = h * (p + 2 * n)

    def joined(x: Array, B: Array, C: Array) -> Array:
        parts = [x, B.repeat(h // g, axis=-2), C.repeat(h // g, axis=-2)]
        return jnp.concatenate(parts, axis=-1).reshape(*x.shape[:-2], d)

    weight = joined(*(options.pop(f"{part}_kernel") for part in "xBC"))
    bias = joined(*(options.pop(f"{part}_bias") for part in "xBC")) if "x_bias" in options else None
    scan_only = {name: options.pop(name) for name in _SCAN_ONLY if name in options}
    window = conv_state.reshape(*conv_state.shape[:-2], d)
    convolved = conv.forward(x=joined(x, B, C), weight=weight, bias=bias, silu=True, start=0, state=window, **options)
    x, B, C = jnp.split(convolved["y"].reshape(b, t, h, p + 2 * n), [p, p + n], axis=-1)
    A = -jnp.exp(A_log.astype(at_least_float32(A_log.dtype)))
    scanned = ssd.forward(x=x, A=A, B=B, C=C, **scan_only, **options)
    return scanned | {"conv_state": convolved["state"].reshape(conv_state.shape)}
