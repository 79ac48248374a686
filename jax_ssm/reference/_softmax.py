"""The masked softmax, and the slopes of ALiBi."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ssm.reference._recurrence import widen


def softmax(
    x: ArrayLike, *, scale: float = 1.0, mask: ArrayLike | None = None, slopes: ArrayLike | None = None
) -> Array:
    """The mathematics of `jax_ssm.softmax`."""
    mask = jnp.asarray(True if mask is None else mask)
    scores, added, factors = widen(x, jnp.where(mask, 0.0, -jnp.inf) if mask.dtype == bool else mask, slopes)
    factors = jnp.ones((), scores.dtype) if factors is None else factors[..., None, None]
    scaled, added, factors = jnp.broadcast_arrays(scores * jnp.asarray(scale, scores.dtype), added, factors)
    kept = added != -jnp.inf
    logits = jnp.where(kept, scaled + jnp.where(kept, added, 0) * factors, -jnp.inf)
    empty = (logits == -jnp.inf).all(axis=-1, keepdims=True)
    y = jnp.where(empty, 0, jax.nn.softmax(jnp.where(empty, 0, logits)))
    return y.reshape(scores.shape).astype(jnp.asarray(x).dtype)


def alibi_slopes(heads: int, *, max_bias: float = 8.0) -> Array:
    """The mathematics of `jax_ssm.alibi_slopes`."""

    def geometric(count: int) -> list[float]:
        return [2 ** (-max_bias * (i + 1) / count) for i in range(count)]

    below = 1 << (heads.bit_length() - 1)
    return jnp.array((geometric(below) + geometric(2 * below)[::2])[:heads], jnp.float32)
