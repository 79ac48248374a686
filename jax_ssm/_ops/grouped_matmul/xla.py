"""Cuts each group into tiles of rows, and walks the tiles with one product each.

Each group's last tile is padded. A tile has at most the mean group's rows, so the padding at most doubles the work.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.precision import linear_precision
from jax_ssm._core.signature import FrozenPlan
from jax_ssm._ops.grouped_matmul.groups import clipped_ends, own_sizes

_MOST_TILE_ROWS = 1024


class _Tiles(NamedTuple):
    group: Array  # (tiles,). The spare tiles at the end have no rows, and continue the last group that has some
    source: Array  # (tiles, size): the row in each place, or `rows` for padding
    place: Array  # (rows,): each row's place in the flattened tiles, or one past them if it is in no group

    def cut(self, x: Array) -> Array:
        return x.at[self.source].get(mode="fill", fill_value=0)

    def join(self, tiled: Array) -> Array:
        return lax.collapse(tiled, 0, 2).at[self.place].get(mode="fill", fill_value=0)


def forward(*, x: Array, weights: Array, group_sizes: Array, plan: FrozenPlan) -> Arrays:
    if not (x.size and weights.size):
        return {"y": jnp.zeros((len(x), weights.shape[2]), x.dtype)}
    tiles = _tiles(own_sizes(group_sizes, len(x), plan), len(x))
    return {"y": _multiply("ri,io->ro", tiles, x, weights)}


def backward(*, x: Array, weights: Array, group_sizes: Array, d_y: Array, plan: FrozenPlan) -> Arrays:
    if not (x.size and weights.size):
        return {"d_x": jnp.zeros_like(x), "d_weights": jnp.zeros_like(weights)}
    tiles = _tiles(own_sizes(group_sizes, len(x), plan), len(x))

    def add_tile(carry: tuple[Array, Array], tile: tuple[Array, ...]) -> tuple[tuple[Array, Array], None]:
        (total, d_weights), (group, is_first, rows, d_rows) = carry, tile
        total = jnp.where(is_first, 0, total) + _product("ri,ro->io", rows, d_rows)
        return (total, lax.dynamic_update_index_in_dim(d_weights, total.astype(weights.dtype), group, 0)), None

    start = jnp.zeros(weights.shape[1:], at_least_float32(x.dtype)), jnp.zeros_like(weights)
    is_first = tiles.group != jnp.roll(tiles.group, 1)
    (_, d_weights), _ = lax.scan(add_tile, start, (tiles.group, is_first, tiles.cut(x), tiles.cut(d_y)))
    return {"d_x": _multiply("ro,io->ri", tiles, d_y, weights), "d_weights": d_weights}


def _multiply(subscripts: str, tiles: _Tiles, x: Array, weights: Array) -> Array:
    def multiply_tile(tile: tuple[Array, Array]) -> Array:
        group, rows = tile
        return _product(subscripts, rows, lax.dynamic_index_in_dim(weights, group, keepdims=False)).astype(x.dtype)

    return tiles.join(lax.map(multiply_tile, (tiles.group, tiles.cut(x))))


def _product(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(
        subscripts, a, b, precision=linear_precision(a.dtype), preferred_element_type=at_least_float32(a.dtype)
    )


def _tiles(group_sizes: Array, rows: int) -> _Tiles:
    groups = len(group_sizes)
    size = min(1 << (max(rows // groups, 1).bit_length() - 1), _MOST_TILE_ROWS)
    count = (rows + min(groups, rows) * (size - 1)) // size
    ends = clipped_ends(group_sizes, rows)
    sizes = jnp.diff(ends, prepend=jnp.int32(0))
    tile_ends = jnp.cumsum(-(-sizes // size))
    shifts = (tile_ends + -sizes // size) * size - (ends - sizes)  # from a group's rows to their places

    last_tile = jnp.maximum(tile_ends[-1] - 1, 0)
    group = _search(tile_ends, jnp.minimum(jnp.arange(count, dtype=jnp.int32), last_tile))
    source = jnp.arange(count * size, dtype=jnp.int32).reshape(count, size) - shifts[group][:, None]
    row = jnp.arange(rows, dtype=jnp.int32)
    return _Tiles(
        group,
        jnp.where(source < ends[group][:, None], source, rows),
        jnp.where(row < ends[-1], row + shifts[_search(ends, row)], count * size),
    )


def _search(ends: Array, items: Array) -> Array:
    """The group of each item, or the last group for an item past them all."""
    return jnp.searchsorted(ends[:-1], items, side="right", method="scan_unrolled").astype(jnp.int32)
