"""`expert_activation` in `jax.numpy`."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays


def forward(*, x: Array, weights: Array, places: Array, gated: bool) -> Arrays:
    by_row = jnp.zeros_like(weights.ravel()).at[places.ravel()].set(weights.ravel(), unique_indices=True)
    return {"y": activate(x.astype(weights.dtype), gated) * by_row[:, None]}


def activate(x: Array, gated: bool) -> Array:
    """If `gated`, each even column of `x` is the gate of the next."""
    if not gated:
        return jax.nn.relu(x) ** 2
    pairs = x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2)
    return jax.nn.silu(pairs[..., 0]) * pairs[..., 1]
