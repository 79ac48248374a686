"""The scan of Mamba-2."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ssm.reference._recurrence import recur, step_size, widen


def ssd(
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
    """The mathematics of `jax_ssm.ssd`."""
    inputs, steps, rates, writes, reads, skip, gates, bias = widen(x, dt, A, B, C, D, z, dt_bias)
    (h, p), (g, n) = inputs.shape[2:], writes.shape[2:]

    def step(S: Array, token: Any) -> tuple[Array, Array]:
        x, dt, A, B, C, z = token
        delta = step_size(dt, bias, dt_softplus, dt_limit)
        B, C = B.repeat(h // g, axis=0), C.repeat(h // g, axis=0)
        S = jnp.exp(delta * A)[:, None, None] * S + (delta[:, None] * x)[:, :, None] * B[:, None]
        y = (S * C[:, None]).sum(axis=-1) + (0 if skip is None else skip.reshape(h, -1) * x)
        return S, y if z is None else y * jax.nn.silu(z)

    tokens = (inputs, steps, jnp.broadcast_to(rates, steps.shape), writes, reads, gates)
    y, state = recur(step, tokens, jnp.zeros((h, p, n), inputs.dtype), **sequence_options)
    return y.astype(jnp.asarray(x).dtype), state
