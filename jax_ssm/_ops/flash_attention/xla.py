"""FlashAttention (Dao and others, 2022) in `jax.numpy`: each block of queries visits the blocks of keys that it sees.

The backward pass is written out, so that it skips the same blocks and keeps a NaN in its own sequence. Both passes are
scans of a fixed length, which JAX can differentiate again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.precision import precision_for

BLOCK = 512  # the most tokens in a block


class _Keys(NamedTuple):
    """Each array has a first axis of blocks."""

    k: Array  # (b, g, 1, c, p)
    v: Array
    position: Array  # (b, c), which is -1 at padding


def forward(*, q: Array, k: Array, v: Array, key_range: Array, query_range: Array, scale: float, **_: Array) -> Arrays:
    if not q.size:
        return {"out": q}
    keys = _key_blocks(k, v, query_range)

    def block(_: None, queries: tuple[Array, Array]) -> tuple[None, Array]:
        return None, _attend(*queries, keys, scale)[0].astype(q.dtype)

    _, out = _scan(block, None, (_head_blocks(q, key_range, k.shape[2]), _blocks(key_range, -1)))
    return {"out": _join(out, q)}


def backward(
    *, q: Array, k: Array, v: Array, key_range: Array, query_range: Array, d_out: Array, scale: float, **_: Array
) -> Arrays:
    if not q.size:
        return {"d_q": q, "d_k": jnp.zeros_like(k), "d_v": jnp.zeros_like(v)}
    keys, wide = _key_blocks(k, v, query_range), at_least_float32(q.dtype)

    def block(sums: tuple[Array, Array], queries: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], Array]:
        q, d_out, key_range = queries
        out, top, total = _attend(q, key_range, keys, scale)
        delta = (out * d_out.astype(wide)).sum(-1, keepdims=True)

        def visit(d_q: Array, own: _Keys, seen: Array) -> tuple[Array, tuple[Array, Array]]:
            logits = _logits(q, own.k, seen, scale) - top
            weights = jnp.exp(jnp.where(logits > 0, 0, logits)) / total  # a huge score may round differently this time
            d_scores = scale * weights * (_products(d_out, own.v) - delta)
            d_k, d_v = _sum_over_queries(d_scores, seen, q), _sum_over_queries(weights, seen, d_out)
            return d_q + _sum_over_keys(d_scores, seen, own.k), (d_k, d_v)

        # The sums stay out of the inner loop, because XLA copies all that goes through a condition.
        nothing = (jnp.zeros(keys.k.shape[1:], wide),) * 2
        d_q, added = _over_seen_blocks(visit, jnp.zeros_like(out), nothing, key_range, keys)
        return jax.tree.map(jnp.add, sums, added), d_q.astype(q.dtype)

    queries = *(_head_blocks(x, key_range, k.shape[2]) for x in (q, d_out)), _blocks(key_range, -1)
    (d_k, d_v), d_q = _scan(block, (jnp.zeros(keys.k.shape, wide),) * 2, queries)
    return {"d_q": _join(d_q, q), "d_k": _join(d_k, k), "d_v": _join(d_v, v)}


def _attend(q: Array, key_range: Array, keys: _Keys, scale: float) -> tuple[Array, Array, Array]:
    """The online softmax of one block of queries: its output, each query's greatest logit, and its sum of weights."""

    def visit(carry: tuple[Array, ...], own: _Keys, seen: Array) -> tuple[tuple[Array, ...], None]:
        out, old_top, total = carry
        logits = _logits(q, own.k, seen, scale)
        top = lax.stop_gradient(jnp.maximum(old_top, logits.max(-1, keepdims=True)))
        weights, kept = jnp.exp(logits - top), jnp.exp(old_top - top)
        out = kept * out + _sum_over_keys(weights, seen, own.v)
        return (out, top, kept * total + weights.sum(-1, keepdims=True)), None

    out = jnp.zeros(q.shape, at_least_float32(q.dtype))
    start = out, jnp.full_like(out[..., :1], jnp.finfo(out.dtype).min), out[..., :1]
    (out, top, total), _ = _over_seen_blocks(visit, start, None, key_range, keys)
    total = jnp.where(total == 0, 1, total)
    return out / total, top, total


def _over_seen_blocks(visit: Callable[..., Any], carry: Any, nothing: Any, key_range: Array, keys: _Keys) -> Any:
    """Scans `visit(carry, block, seen)` over the blocks of keys. One that no row's queries reach gives `nothing`."""
    low, high = key_range[..., :1], key_range[..., 1:]
    stop = high.max(1, keepdims=True)
    start = jnp.where(low < 0, stop, low).min(1, keepdims=True)

    def on_block(carry: Any, own: _Keys) -> Any:
        position = own.position[:, None]
        return visit(carry, own, ((low <= position) & (position < high))[:, None, None])

    def if_needed(carry: Any, own: _Keys) -> Any:
        needed = ((start <= own.position[:, None]) & (own.position[:, None] < stop)).any()
        return lax.cond(needed, on_block, lambda carry, _: (carry, nothing), carry, own)

    return _scan(on_block if len(keys.k) == 1 else if_needed, carry, keys)


def _logits(q: Array, k: Array, seen: Array, scale: float) -> Array:
    return jnp.where(seen, scale * _products(q, k), -jnp.inf)


def _products(by_query: Array, by_key: Array) -> Array:
    return _einsum("bgrtp,bgcp->bgrtc", by_query, by_key[:, :, 0])


def _sum_over_keys(weights: Array, seen: Array, x: Array) -> Array:
    """`weights @ x` over the pairs that are `seen`. A NaN or infinity in `x` spoils only those pairs' sums."""
    finite = jnp.isfinite(x).all(-1, keepdims=True)
    weights = jnp.where(seen, jnp.where(finite.swapaxes(3, 4), weights, jnp.nan), 0)
    return _einsum("bgrtc,bgcp->bgrtp", weights, jnp.where(finite, x, 0)[:, :, 0])


def _sum_over_queries(weights: Array, seen: Array, x: Array) -> Array:
    """The same for `weights.T @ x`, which also adds up the heads of each group."""
    finite = jnp.isfinite(x).all(-1, keepdims=True)
    weights = jnp.where(seen, jnp.where(finite, weights, jnp.nan), 0)
    return _einsum("bgrtc,bgrtp->bgcp", weights, jnp.where(finite, x, 0))[:, :, None]


def _einsum(formula: str, x: Array, operand: Array) -> Array:
    wide = at_least_float32(operand.dtype)
    return jnp.einsum(formula, x.astype(wide), operand.astype(wide), precision=precision_for(operand.dtype))


def _scan(f: Callable[[Any, Any], Any], carry: Any, blocks: tuple[Array, ...]) -> tuple[Any, Any]:
    """`lax.scan`, without the cost of compiling a loop for one block."""
    if len(blocks[0]) > 1:
        return lax.scan(f, carry, blocks)
    carry, y = f(carry, jax.tree.map(lambda x: x[0], blocks))
    return carry, jax.tree.map(lambda x: x[None], y)


def _blocks(x: Array, fill: int) -> Array:
    """`(b, t, ...)` as `(blocks, b, tokens, ...)`, in blocks of equal size."""
    b, t, *rest = x.shape
    count = -(-t // BLOCK)
    x = jnp.pad(x, [(0, 0), (0, -t % count), *[(0, 0)] * len(rest)], constant_values=fill)
    return x.reshape(b, count, -1, *rest).swapaxes(0, 1)


def _head_blocks(x: Array, own_range: Array, groups: int) -> Array:
    """`(b, t, h, p)` as `(blocks, b, g, h / g, tokens, p)`, with zeros at padding."""
    x = _blocks(jnp.where(own_range[:, :, :1, None] < 0, 0, x), 0)
    return jnp.moveaxis(x.reshape(*x.shape[:3], groups, -1, x.shape[-1]), 2, 4)


def _key_blocks(k: Array, v: Array, query_range: Array) -> _Keys:
    _, c, g, _ = k.shape
    position = jnp.where(query_range[..., 0] < 0, -1, jnp.arange(c, dtype=jnp.int32)[None])
    return _Keys(_head_blocks(k, query_range, g), _head_blocks(v, query_range, g), _blocks(position, -1))


def _join(blocks: Array, like: Array) -> Array:
    """The inverse of `_head_blocks`."""
    b, t, h, p = like.shape
    return blocks.transpose(1, 0, 4, 2, 3, 5).reshape(b, -1, h, p)[:, :t].astype(like.dtype)
