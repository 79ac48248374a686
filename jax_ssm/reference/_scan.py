"""The scan of Mamba-1."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ssm.reference._recurrence import recur, step_size, widen


def selective_scan(
    x: ArrayLike,
    dt: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    *,
    D: ArrayLike | None = None,
    z: ArrayLike | None = None,
    dt_bias: ArrayLike | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    **sequence_options: Any,
) -> tuple[Array, Array]:
    """The mathematics of `jax_ssm.selective_scan`."""
    inputs, steps, rates, writes, reads, skip, gates, bias = widen(x, dt, A, B, C, D, z, dt_bias)
    (b, t, d), n = inputs.shape, rates.shape[1]

    def grouped(weights: Array) -> Array:
        """B or C as (b, t, g, n). A constant one has a group for each channel."""
        return weights[:, :, None] if weights.ndim == 3 else jnp.broadcast_to(weights, (b, t, weights.shape[-2], n))

    def step(S: Array, token: Any) -> tuple[Array, Array]:
        x, dt, B, C, z = token
        delta = step_size(dt, bias, dt_softplus, dt_limit)
        B, C = B.repeat(d // len(B), axis=0), C.repeat(d // len(C), axis=0)
        S = jnp.exp(delta[:, None] * rates) * S + (delta * x)[:, None] * B
        y = (S * C).sum(axis=-1) + (0 if skip is None else skip * x)
        return S, y if z is None else y * jax.nn.silu(z)

    tokens = (inputs, steps, grouped(writes), grouped(reads), gates)
    y, state = recur(step, tokens, jnp.zeros((d, n), inputs.dtype), **sequence_options)
    return y.astype(jnp.asarray(x).dtype), state
