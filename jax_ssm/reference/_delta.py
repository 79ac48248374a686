"""The gated delta rule."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ssm.reference._recurrence import recur, widen


def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike | None,
    beta: ArrayLike,
    *,
    scale: float | None = None,
    normalize: bool = False,
    **sequence_options: Any,
) -> tuple[Array, Array]:
    """The mathematics of `jax_ssm.gated_delta_rule`."""
    tokens = widen(q, k, v, jnp.zeros_like(beta) if log_decay is None else log_decay, beta)
    (g, n), (h, p) = tokens[0].shape[2:], tokens[2].shape[2:]
    factor = n**-0.5 if scale is None else float(scale)

    def step(S: Array, token: Any) -> tuple[Array, Array]:
        q, k, v, log_decay, beta = token
        if normalize:
            q, k = (x / jnp.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6) for x in (q, k))
        q, k = (x.repeat(h // g, axis=0)[:, None] for x in (q, k))
        S = jnp.exp(log_decay)[:, None, None] * S
        S = S + (beta[:, None] * (v - (S * k).sum(axis=-1)))[:, :, None] * k
        return S, factor * (S * q).sum(axis=-1)

    y, state = recur(step, tokens, jnp.zeros((h, p, n), tokens[0].dtype), **sequence_options)
    return y.astype(jnp.asarray(v).dtype), state
