"""Turns every option that masks into ranges of token positions, which is all that an implementation is told.

  key_range    (b, t, 2)  query i sees the keys j with key_range[i, 0] <= j < key_range[i, 1] that are not padding
  query_range  (b, c, 2)  the same relation from the keys' side

Padding has the range (-1, -1). Among the real tokens of a row, neither end ever decreases.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays, Op
from jax_ssm._core.primitive import Results, run
from jax_ssm._core.sequences.context import AxisName
from jax_ssm._core.sequences.order import places, visiting_order


class Rows(NamedTuple):
    """Where the sequences lie in `b` whole rows of `c` tokens. At most one of the arrays is given."""

    b: int
    c: int
    lengths: Array | None
    segment_ids: Array | None
    offsets: Array | None


def whole_rows(
    b: int, t: int, lengths: Array | None, segment_ids: Array | None, offsets: Array | None, axis: AxisName | None
) -> Rows:
    """The rows of a call that has `t` tokens on each shard of `axis`."""
    c = t if axis is None else t * lax.axis_size(axis)
    return Rows(b, c, lengths, None if segment_ids is None else gather_tokens(segment_ids, axis), offsets)


def gather_tokens(x: Array, axis: AxisName | None) -> Array:
    return x if axis is None else lax.all_gather(x, axis, axis=1, tiled=True)


def own_tokens(x: Array, axis: AxisName | None) -> Array:
    """The inverse of `gather_tokens`."""
    if axis is None:
        return x
    t = x.shape[1] // lax.axis_size(axis)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(axis) * t, t, 1)


def ranges(rows: Rows, *, causal: bool, window: int | None) -> tuple[Array, Array]:
    """`key_range` and `query_range` of the whole rows."""
    results = dict.fromkeys(("key_range", "query_range"), (jnp.int32, "bcr"))
    found = _on_shards(_RANGES, rows, results, causal=causal, window=window if window and window < rows.c else None)
    return found["key_range"], found["query_range"]


def positions(rows: Rows) -> Array:
    """`(b, c)`: how many real tokens precede each token in its sequence. It is 0 at padding."""
    return _on_shards(_POSITIONS, rows, {"positions": (jnp.int32, "bc")})["positions"]


def _on_shards(op: Op, rows: Rows, results: Results, **attributes: Hashable) -> Arrays:
    """Runs `op` on each device's rows. JAX itself neither scans nor indexes along an axis of an Explicit mesh."""
    operands = {
        "lengths": (rows.lengths, "b"),
        "segment_ids": (rows.segment_ids, "bc"),
        "offsets": (None if rows.offsets is None else rows.offsets[None], "bo"),
    }
    if rows.c == 0 or all(x is None for x, _ in operands.values()):
        plain = op.xla(c=rows.c, **attributes)
        return {name: jnp.broadcast_to(x, (rows.b, *x.shape[1:])) for name, x in plain.items()}
    sizes, attributes = {"c": rows.c, "r": 2}, attributes | {"c": rows.c}
    return run(op, operands, results, split="b", implementation="xla", attributes=attributes, sizes=sizes)


def _ranges(*, c: int, causal: bool, window: int | None, **layout: Array) -> Arrays:
    real, start, stop = _reach(c, window, **layout)

    def pair(low: Array, high: Array) -> Array:
        # With a selection in place of a stack, XLA writes both ranges in one kernel.
        return jnp.where(real[..., None], jnp.where(places(2)[None] == 0, low[..., None], high[..., None]), -1)

    if causal:
        return {"key_range": pair(start, places(c) + 1), "query_range": pair(places(c), stop)}
    return dict.fromkeys(("key_range", "query_range"), pair(start, stop))


def _positions(*, c: int, **layout: Array) -> Arrays:
    real, start, _ = _reach(c, None, **layout)
    if "segment_ids" not in layout:
        return {"positions": jnp.where(real, places(c) - start, 0)}
    count = jnp.cumsum(real, axis=1, dtype=jnp.int32)
    return {"positions": jnp.where(real, count - _take(count, start), 0)}


def _reach(
    c: int,
    window: int | None,
    lengths: Array | None = None,
    segment_ids: Array | None = None,
    offsets: Array | None = None,
) -> tuple[Array, Array, Array]:
    """Whether each token is real, and the start and stop of the part of its sequence that is within `window` of it."""
    token = places(c)
    if segment_ids is not None:
        # Looking ahead is looking back in the mirrored row, and stacking the two halves the number of kernels.
        both = jnp.where(places(2).T[..., None] == 0, segment_ids[None], segment_ids[None, :, ::-1])
        back, mirrored = jax.vmap(lambda ids: _reach_back(ids, window))(both)
        return segment_ids >= 0, back, c - mirrored[:, ::-1]
    if offsets is None:
        start, stop = jnp.zeros_like(token), jnp.full_like(token, c) if lengths is None else lengths.clip(0, c)[:, None]
    else:
        borders = lax.cummax(offsets.clip(0, c), axis=1)
        passed = jax.vmap(lambda row: jnp.searchsorted(row, token[0], side="right", method="scan_unrolled"))(borders)
        start, stop = _take(borders, passed - 1), _take(borders, passed)
    real = (start <= token) & (token < stop)
    if window is not None:
        start, stop = jnp.maximum(start, token + 1 - window), token + jnp.minimum(stop - token, window)
    return real, start, stop


def _reach_back(ids: Array, window: int | None) -> Array:
    """The first token of each real token's segment that is fewer than `window` real tokens behind it."""
    token, real = places(ids.shape[1]), ids >= 0
    previous = lax.cummax(jnp.where(jnp.roll(real, 1, axis=1) & (token > 0), token - 1, -1), axis=1)
    opens = real & ((previous < 0) | (ids != _take(ids, previous)))
    start = lax.cummax(jnp.where(opens, token, 0), axis=1)
    if window is None:
        return start
    order = visiting_order(ids, reverse=False)
    return jnp.maximum(start, _take(order.tokens, order.positions + 1 - window))


def _take(x: Array, index: Array) -> Array:
    return jnp.take_along_axis(x, index.clip(0, x.shape[1] - 1), axis=1, mode="promise_in_bounds")


# These are only ever asked for XLA.
_RANGES = Op("attention_ranges", _ranges, lambda wanted, **operands: _ranges(**operands))
_POSITIONS = Op("attention_positions", _positions, lambda wanted, **operands: _positions(**operands))
