"""The causal, depthwise convolution."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ssm.reference._recurrence import recur, widen


def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    start: int | None = None,
    **sequence_options: Any,
) -> tuple[Array, Array]:
    """The mathematics of `jax_ssm.causal_conv1d`."""
    inputs, taps, shift = widen(x, weight, bias)
    (k, d), dtype = taps.shape, jnp.asarray(x).dtype

    def step(past: Array, token: Array) -> tuple[Array, Array]:
        window = jnp.concatenate([past, token[None]])
        y = (taps * window).sum(axis=0) + (0 if shift is None else shift)
        return window[1:], jax.nn.silu(y) if activation == "silu" else y

    y, state = recur(step, inputs[..., start:][..., :d], jnp.zeros((k - 1, d), inputs.dtype), **sequence_options)
    return y.astype(dtype), state.astype(dtype) if sequence_options.get("state") is None else state
