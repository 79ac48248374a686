"""Serves the sequence options in `jax.numpy`, for any recurrence that can take a step of one chunk.

Each sequence's real tokens are laid out in the order of their visits, from the start of a chunk on. So a step sees no
gaps, no reversal, and never two sequences.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.sequences.order import places, visiting_order


class Chunk(NamedTuple):
    tokens: Arrays  # each (b, size, ...), zero at padding
    real: Array  # (b, size); the real tokens come first
    fresh: Array | None  # (b, size), where the state is cleared before the token; None if nowhere


# (state, chunk) -> (state after the last real token, y). What y holds at padding is dropped, but must be finite.
Step = Callable[[Array, Chunk], tuple[Array, Array]]


class _Layout(NamedTuple):
    """Where the tokens go among `cells = chunks * size` cells a row. An index past the end stands for none."""

    real: Array  # (b, cells)
    tokens: Array | None = None  # (b, cells), the token in each cell; None if every token keeps its place
    cells: Array | None = None  # (b, t), the cell of each token
    fresh: Array | None = None  # (b, cells)
    owners: Array | None = None  # (b, chunks), with offsets: the sequence that starts in each chunk
    ends: Array | None = None  # (b, s), with offsets: each sequence's last chunk


def scan_chunks(
    step: Step,
    tokens: Arrays,
    zero: Array,
    size: int,
    *,
    reverse: bool,
    state: Array | None = None,
    lengths: Array | None = None,
    segment_ids: Array | None = None,
    offsets: Array | None = None,
    reset: Array | None = None,
    read: Array | None = None,
    write: Array | None = None,
    write_each: Array | None = None,
) -> Arrays:
    """Runs `step` over `tokens`, each (b, t, ...), in chunks of at most `size`. The backward pass recomputes each step.

    `zero` is one sequence's empty state, in the dtype that `step` computes in. The options are as in `options.py`.
    """
    b, t = tokens["x"].shape[:2]
    s = 1 if offsets is None else offsets.shape[1] - 1
    start, pool = _starting_states(zero, (b, s), state, reset, read)
    size = 1 if write_each is not None else max(1, min(size, -(-t // max(s, 1))))
    if offsets is not None:
        layout = _packed_layout(offsets, t, size, reverse)
    else:
        layout = _row_layout(b, t, size, lengths, segment_ids, reverse)
    chunks = layout.real.shape[1] // size

    def by_chunk(x: Array) -> Array:
        return x.reshape(b, chunks, size, *x.shape[2:]).swapaxes(0, 1)

    def lay_out(x: Array) -> Array:
        if layout.tokens is not None:
            return _take(x, layout.tokens)
        return select(layout.real, jnp.pad(x, [(0, 0), (0, chunks * size - t)] + [(0, 0)] * (x.ndim - 2)), 0)

    def body(
        carry: Array, inputs: tuple[Chunk, tuple[Array, Array] | None]
    ) -> tuple[Array, tuple[Array, Array | None]]:
        chunk, restart = inputs
        carry, y = step(carry if restart is None else select(*restart, carry), chunk)
        return carry, (select(chunk.real, y, 0), None if offsets is None and write_each is None else carry)

    inputs = jax.tree.map(by_chunk, Chunk(jax.tree.map(lay_out, tokens), layout.real, layout.fresh))
    if layout.owners is None:
        first, restarts = start[:, 0], None
    else:
        first = jnp.broadcast_to(zero, (b, *zero.shape))
        restarts = ((layout.owners < s).T, _take(start, layout.owners).swapaxes(0, 1))
    if chunks == 1:  # a loop would compute with the zero gradient of a final state that nothing uses
        last, outputs = body(first, jax.tree.map(lambda x: x[0], (inputs, restarts)))
        y, states = jax.tree.map(lambda x: x[None], outputs)
    else:
        last, (y, states) = lax.scan(jax.checkpoint(body, prevent_cse=False), first, (inputs, restarts))

    y = y.swapaxes(0, 1).reshape(b, chunks * size, *y.shape[3:])
    y = y[:, :t] if layout.cells is None else _take(y, layout.cells)
    if states is None:
        final = last[:, None]
    elif layout.ends is not None:
        final = _take(states.swapaxes(0, 1), layout.ends)
    else:
        assert write_each is not None
        final, write = states.swapaxes(0, 1), jnp.where(layout.real, lay_out(write_each), -1)
    if pool is not None and write is not None:
        return {"y": y, "state": pool.at[write].set(final.astype(pool.dtype), mode="drop", wrap_negative_indices=False)}
    return {"y": y, "state": final if offsets is not None else final[:, 0]}


def _starting_states(
    zero: Array, count: tuple[int, int], state: Array | None, reset: Array | None, read: Array | None
) -> tuple[Array, Array | None]:
    """Returns the state of each sequence, (b, s, ...), and the pool if there is one."""
    if state is None:
        return jnp.broadcast_to(zero, (*count, *zero.shape)), None
    pool = None
    if read is None:
        start = state.reshape(*count, *zero.shape)
    else:
        # The barrier puts the read before the write. Without it XLA may copy the pool, to fuse the read into y.
        start, pool = lax.optimization_barrier((state.at[read].get(mode="fill", fill_value=jnp.nan), state))
        start = select(read >= 0, start, 0)
    return (start if reset is None else select(~reset, start, 0)).astype(zero.dtype), pool


def _row_layout(b: int, t: int, size: int, lengths: Array | None, segment_ids: Array | None, reverse: bool) -> _Layout:
    cells = max(1, -(-t // size)) * size
    cell, token = places(cells), places(t)
    if segment_ids is not None and t > 0:
        order = visiting_order(segment_ids, reverse)
        real, tail = cell < order.lengths[:, None], [(0, 0), (0, cells - t)]
        tokens = jnp.where(real, jnp.pad(order.tokens, tail), t)
        return _Layout(real, tokens, jnp.where(segment_ids >= 0, order.positions, cells), jnp.pad(order.fresh, tail))
    count = jnp.full((b, 1), t, jnp.int32) if lengths is None else lengths.clip(0, t)[:, None]
    real = cell < count
    if not reverse:
        return _Layout(real)
    return _Layout(real, jnp.where(real, count - 1 - cell, t), jnp.where(token < count, count - 1 - token, cells))


def _packed_layout(offsets: Array, t: int, size: int, reverse: bool) -> _Layout:
    s = offsets.shape[1] - 1
    chunks = t // size + max(s, 1)
    offsets = lax.cummax(offsets.clip(0, t), axis=1)
    begins, lengths = offsets[:, :-1], jnp.diff(offsets, axis=1)
    owned = jnp.maximum(1, -(-lengths // size))  # an empty sequence has a chunk too, to hand its state on
    through = jnp.cumsum(owned, axis=1)
    firsts = through - owned

    def runs_at(ends: Array, count: int) -> Array:
        return jax.vmap(lambda ends: jnp.searchsorted(ends, places(count)[0], side="right", method="scan_unrolled"))(
            ends
        )

    def flip(position: Array, sequence: Array) -> Array:
        return _take(lengths, sequence) - 1 - position if reverse else position

    owners = runs_at(through, chunks)
    sequence = owners.repeat(size, axis=1)
    position = places(chunks * size) - _take(firsts, sequence) * size
    real = position < _take(lengths, sequence)
    tokens = jnp.where(real, _take(begins, sequence) + flip(position, sequence), t)

    sequence = runs_at(offsets[:, 1:], t)
    position = places(t) - _take(begins, sequence)
    inside = (position >= 0) & (sequence < s)
    cells = jnp.where(inside, _take(firsts, sequence) * size + flip(position, sequence), chunks * size)
    starting = jnp.where(_take(firsts, owners) == places(chunks), owners, s)
    return _Layout(real, tokens, cells, owners=starting, ends=through - 1)


def _take(x: Array, index: Array) -> Array:
    """x[row, index[row, i]], and zero where the index is past the end."""
    if x.shape[1] == 0:
        return jnp.zeros(index.shape + x.shape[2:], x.dtype)
    return jax.vmap(lambda x, index: x.at[index].get(mode="fill", fill_value=0))(x, index)


def select(mask: Array, x: Array, otherwise: Array | int) -> Array:
    """`jnp.where` with a mask on the leading axes."""
    return jnp.where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), x, otherwise)
