"""Attention in `jax.numpy`, a block of queries at a time, so that neither pass holds all the scores."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

BLOCK = 128  # tokens


def over_blocks(f: Callable[[Callable[..., Array]], Any], t: int) -> Any:
    """Joins the results of `f(cut)` on axis 1, for each block of the `t` tokens. The backward pass recomputes each.

    `cut(x, axis=1)` is the block's part of `x`, or all of `x` if that axis broadcasts.
    """
    if t <= BLOCK:
        return f(lambda x, axis=1: x)

    @jax.checkpoint
    def block(start: Array) -> Any:
        tokens = jnp.minimum(start + jnp.arange(BLOCK), t - 1)
        return f(lambda x, axis=1: x if x.shape[axis] == 1 else jnp.take(x, tokens, axis, mode="clip"))

    blocks = lax.map(block, jnp.arange(0, t, BLOCK))
    return jax.tree.map(lambda y: lax.collapse(jnp.moveaxis(y, 0, 1), 1, 3)[:, :t], blocks)


class Partial(NamedTuple):
    """Attention to some of the keys. A weight is `exp(score - top)`, and partial results merge into the whole."""

    top: Array  # (b, t, h, 1): the largest score, or -inf
    total: Array  # (b, t, h, 1): of the weights
    sums: Array  # (b, t, h, p): of the weighted values

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: Any, sinks: Array | None) -> "Partial":
        """The result before any key, in which only the sinks have weight."""
        sink = jnp.broadcast_to(-jnp.inf if sinks is None else sinks, (*shape[:3], 1)).astype(dtype)
        top = lax.stop_gradient(sink)
        return cls(top, jnp.exp(sink - _baseline(top)), jnp.zeros(shape, dtype))

    def factor(self, other: "Partial") -> Array:
        """What brings these weights to the larger `top` of `other`."""
        return jnp.exp(self.top - _baseline(other.top))

    def merge(self, other: "Partial") -> "Partial":
        both = self._replace(top=jnp.maximum(self.top, other.top))
        a, b = self.factor(both), other.factor(both)
        return Partial(both.top, a * self.total + b * other.total, a * self.sums + b * other.sums)

    def normalize(self, x: Array) -> Array:
        return x / jnp.where(self.total == 0, 1, self.total)


def _baseline(top: Array) -> Array:
    return jnp.where(top == -jnp.inf, 0, top)


def partial_attention(
    q: Array,
    keys: Array,
    values: Array,
    seen: Array,
    *,
    scale: float,
    precision: lax.Precision,
    softcap: float | None = None,
    bias: Array | float = 0.0,
) -> tuple[Partial, Array]:
    """The result for these keys, and their weights `(b, t, h, c)`. `seen` and `bias` broadcast to the latter.

    Keys that no query of their group sees, and queries that see nothing, are dropped by selection, NaN too.
    """
    (b, t, h, p), (c, g) = q.shape, keys.shape[1:3]
    grouped = (b, t, g, h // g)
    seen = jnp.broadcast_to(seen, (b, t, h, c))
    used = seen.reshape(*grouped, c).any((1, 3)).swapaxes(1, 2)[..., None]
    active = seen.any(-1, keepdims=True)
    q, keys, values = jnp.where(active, q, 0), jnp.where(used, keys, 0), jnp.where(used, values, 0)

    scores = scale * jnp.einsum("btgrp,bcgp->btgrc", q.reshape(*grouped, p), keys, precision=precision)
    if softcap is not None:
        scores = softcap * jnp.tanh(scores / softcap)
    scores = jnp.where(seen, scores.reshape(seen.shape) + bias, -jnp.inf)
    top = lax.stop_gradient(scores.max(-1, keepdims=True))
    weights = jnp.exp(scores - _baseline(top))
    sums = jnp.einsum("btgrc,bcgp->btgrp", weights.reshape(*grouped, c), values, precision=precision)
    return Partial(top, weights.sum(-1, keepdims=True), jnp.where(active, sums.reshape(q.shape), 0)), weights
