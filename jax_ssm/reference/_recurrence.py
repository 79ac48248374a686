"""What the sequence options mean, and the step size of both scans."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import widest


def recur(
    step: Callable[[Array, Any], tuple[Array, Array]],
    tokens: Any,
    zero: Array,
    *,
    state: Any = None,
    reset: Any = None,
    lengths: Any = None,
    segment_ids: Any = None,
    offsets: Any = None,
    slots: Any = None,
    reverse: bool = False,
) -> tuple[Array, Array]:
    """Runs `step(state, token) -> (state, y)` over a tree of `tokens`, each (b, t, ...). `zero` is one empty state."""
    b, t = jax.tree.leaves(tokens)[0].shape[:2]
    check, time = Arguments("reference"), jnp.arange(t, dtype=jnp.int32)[None]

    # Every sequence becomes a row with segment ids. With offsets, each sees the whole row and most of it as padding.
    ids = jnp.zeros((b, t), int) if segment_ids is None else check.array("segment_ids", segment_ids)
    if lengths is not None:
        ids = jnp.where(time < check.indices("lengths", lengths)[:, None], 0, -1)
    if offsets is not None:
        bounds = lax.cummax(check.indices("offsets", offsets))[:, None]
        ids = jnp.where((bounds[:-1] <= time) & (time < bounds[1:]), 0, -1)
        tokens = jax.tree.map(lambda x: x.repeat(len(ids), axis=0), tokens)

    start = jnp.broadcast_to(zero, (len(ids), *zero.shape)) if state is None else jnp.asarray(state)
    pool, dtype = start, start.dtype
    if slots is not None:
        read, write = (check.indices("slots", each) for each in (slots if isinstance(slots, tuple) else (slots, slots)))
        start = jax.vmap(lambda i: jnp.where(i < 0, 0, jnp.where(i < len(pool), pool[i], jnp.nan)))(read)
    if reset is not None:
        start = jax.vmap(lambda clear, state: jnp.where(clear, 0, state))(jnp.asarray(reset), start)

    def visit(carry: tuple[Array, Array], inputs: tuple[Any, Array]) -> Any:
        (state, previous), (token, segment) = carry, inputs
        real, fresh = segment >= 0, (previous >= 0) & (segment != previous)
        after, y = step(jnp.where(fresh, 0, state), jax.tree.map(lambda x: jnp.where(real, x, 0), token))
        state = jnp.where(real, after, state)
        return (state, jnp.where(real, segment, previous)), (jnp.where(real, y, 0), state)

    def run(start: Array, tokens: Any, ids: Array) -> Any:
        return lax.scan(visit, (start.astype(zero.dtype), jnp.array(-1, ids.dtype)), (tokens, ids), reverse=reverse)

    (final, _), (y, states) = jax.vmap(run)(start, tokens, ids)
    if offsets is not None:
        y = y.sum(axis=0, keepdims=True)
    if slots is None:
        return y, final.astype(dtype)
    if write.ndim == 2:
        final, write = states, jnp.where(ids >= 0, write, -1)
    return y, pool.at[jnp.where(write < 0, len(pool), write)].set(final.astype(dtype), mode="drop")


def step_size(dt: Array, bias: Any, softplus: bool, limit: tuple[float, float] | None) -> Array:
    delta = dt if bias is None else dt + bias
    delta = jax.nn.softplus(delta) if softplus else delta
    low, high = (jnp.asarray(bound, delta.dtype) for bound in limit or (-jnp.inf, jnp.inf))
    return jnp.where(delta < low, low, jnp.where(delta > high, high, delta))


def widen(*arrays: Any) -> list[Any]:
    """Casts arrays to their common dtype, and at least float32. None stays None."""
    arrays = tuple(None if x is None else jnp.asarray(x) for x in arrays)
    dtype = widest(jnp.float32, *arrays)
    return [None if x is None else x.astype(dtype) for x in arrays]
