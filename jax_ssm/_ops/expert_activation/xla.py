"""`expert_activation` in `jax.numpy`."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import widest


def forward(*, x: Array, weights: Array, places: Array, gated: bool) -> Arrays:
    by_row = jnp.zeros_like(weights.ravel()).at[places.ravel()].set(weights.ravel(), unique_indices=True)
    wide = widest(x, weights)
    return {"y": activate(x.astype(wide), gated) * by_row.astype(wide)[:, None]}


def activate(x: Array, gated: bool) -> Array:
    """If `gated`, each even column of `x` is the gate of the next."""
    if not gated:
        return jax.nn.relu(x) ** 2
    pairs = x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2)
    return jax.nn.silu(pairs[..., 0]) * pairs[..., 1]
