"""The order in which a recurrence visits the tokens of rows with `segment_ids`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Order(NamedTuple):
    lengths: Array  # (b,), the real tokens of each row
    tokens: Array  # (b, t), the token at each position: the real ones as they are visited, and then the padding
    positions: Array  # (b, t), the inverse of `tokens`
    fresh: Array  # (b, t), whether a position starts a segment other than the row's first


def places(count: int) -> Array:
    """0, 1, 2, ... as one row of int32, which combines with (b, t) indices without promoting rank or dtype."""
    return jnp.arange(count, dtype=jnp.int32)[None]


def visiting_order(segment_ids: Array, reverse: bool) -> Order:
    b, t = segment_ids.shape
    index = places(t)
    real = segment_ids >= 0
    through = jnp.cumsum(real, axis=1, dtype=jnp.int32)  # real tokens up to and with each token
    lengths = real.sum(axis=1, dtype=jnp.int32, keepdims=True)
    positions = jnp.where(real, lengths - through if reverse else through - 1, lengths + index - through)
    tokens = jnp.zeros_like(positions).at[places(b).T, positions].set(index, unique_indices=True)
    ids = jnp.take_along_axis(segment_ids, tokens, axis=1, mode="promise_in_bounds")
    fresh = (ids != jnp.roll(ids, 1, axis=1)) & (index > 0) & (index < lengths)
    return Order(lengths[:, 0], tokens, positions, fresh)
