"""The cross-entropy of a linear head."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ssm.reference._recurrence import widen


def linear_cross_entropy(
    x: ArrayLike,
    table: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    scale: float = 1.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Array:
    """The mathematics of `jax_ssm.linear_cross_entropy`."""
    x, labels = jnp.asarray(x), jnp.asarray(labels)
    features, vectors = widen(x, jnp.asarray(table).astype(x.dtype))
    kept = labels >= 0
    factors = jnp.where(kept, jnp.asarray(1 if weights is None else weights).astype(features.dtype), 0)
    logits = scale * jnp.dot(jnp.where(kept[..., None], features, 0), vectors.T, precision=lax.Precision.HIGHEST)
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.maximum(labels, 0)[..., None], -1, mode="fill")
    losses = -factors * picked[..., 0]
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    total = factors.sum()
    return losses.sum() * jnp.where(total == 0, 0, 1 / jnp.where(total == 0, 1, total))
