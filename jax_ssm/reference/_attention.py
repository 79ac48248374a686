"""Attention over a cache."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike


def decode_attention(
    q: Any,
    k: Any,
    v: Any,
    cache: Any,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    scale: float | None = None,
    rope: Any = None,
    positions: ArrayLike | None = None,
    window: int | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    beams: ArrayLike | None = None,
    head_mask: ArrayLike | None = None,
    out_scale: ArrayLike | None = None,
    return_weights: bool = False,
) -> tuple[Any, ...]:
    """The mathematics of `jax_ssm.decode_attention`."""
    if offsets is not None:
        # Every request becomes a row of its own, which starts with its tokens and is padding after them.
        t = jnp.shape(q.value if hasattr(q, "gain") else q)[1]
        bounds = lax.cummax(jnp.asarray(offsets).astype(jnp.int32).clip(0, t))
        lengths, packed = jnp.diff(bounds), bounds[:-1, None] + _range(t)[None]
        q, k, v, positions = (_unpack(x, packed) for x in (q, k, v, positions))
    q, k, v, cache = _affine(q), _affine(k), _affine(v), jax.tree.map(jnp.asarray, cache)
    (b, t, h, p), (pages, size, g, _) = q.shape, cache.keys.shape
    row, wide = _range(b)[:, None], _wide(q.dtype)
    table = row if cache.table is None else cache.table  # a plain cache has one page a row
    c, past = table.shape[1] * size, cache.lengths.clip(0, 2**31 - 1 - t).astype(jnp.int32)
    cell, token = _range(c)[None], _range(t)[None]
    real = token < jnp.broadcast_to(jnp.asarray(t if lengths is None else lengths, jnp.int32), b)[:, None]
    q, k, v = jax.tree.map(lambda x: jnp.where(real[..., None, None], x, 0), (q, k, v))
    if rope is not None:
        places = jnp.where(real, past[:, None] + token if positions is None else jnp.asarray(positions), 0)
        q, k = jax.tree.map(lambda x: _rotate(rope, x, places), (q, k))
    masks = jnp.broadcast_to(True if mask is None else mask, (b, h, t, c))
    biases = jnp.broadcast_to(0.0 if bias is None else bias, (b, h, t, c)).astype(wide)
    heads = jnp.broadcast_to(True if head_mask is None else head_mask, (b, h))
    scales = [
        jnp.broadcast_to(1.0 if s is None else s, (1, g))[..., None] for s in (cache.key_scale, cache.value_scale)
    ]

    def step(state: Any, i: Array) -> tuple[Any, Any]:
        pools, held = state
        index, fits = held, (held < c) | (cache.ring or k is None)
        if k is not None:
            page = jnp.where(real[:, i] & fits, table[row[:, 0], index % c // size], -1)
            pools = [
                pool.at[page, index % c % size].set(_stored(x[:, i], s, pool), mode="drop", wrap_negative_indices=False)
                for pool, x, s in zip(pools, (k, v), scales, strict=True)
            ]
            held += real[:, i].astype(jnp.int32)

        j = held[:, None] - 1 - (held[:, None] - 1 - cell) % c if cache.ring else cell  # the index in each cell
        distance = index[:, None] - j
        seen = (j >= 0) & (j < held[:, None]) & (True if window is None else distance < window)
        active = real[:, i, None, None] & heads[..., None]
        seen = seen[:, None] & masks[:, :, i] & active & fits[:, None, None]
        source = row
        if beams is not None:
            w = jnp.shape(beams)[1]
            beam = jnp.reshape(beams, (b, c)).clip(0, w - 1).astype(jnp.int32)
            source = jnp.where(distance > 0, row // w * w + beam, row)
        page = table[source, cell // size]
        cells = [x[page, cell % size].astype(wide) * s[None].astype(wide) for x, s in zip(pools, scales, strict=True)]
        keys, values = (jnp.where(seen[..., None], x.repeat(h // g, axis=2).swapaxes(1, 2), 0) for x in cells)

        score = (p**-0.5 if scale is None else scale) * (q[:, i, :, None].astype(wide) * keys).sum(-1)
        score = score if softcap is None else softcap * jnp.tanh(score / softcap)
        score += biases[:, :, i] + jnp.where((page < 0) | (page >= pages), jnp.nan, 0)[:, None]
        if alibi_slopes is not None:
            score -= jnp.asarray(alibi_slopes, wide)[None, :, None] * distance[:, None].astype(wide)
        sink = jnp.broadcast_to(-jnp.inf if sinks is None else sinks, (b, h))[..., None].astype(wide)
        logits = jnp.concatenate([jnp.where(seen, score, -jnp.inf), sink], axis=-1)
        empty = (logits == -jnp.inf).all(-1, keepdims=True)
        weights = jnp.where(empty, 0, jax.nn.softmax(jnp.where(empty, 0, logits)))[..., :c]
        weights = jnp.where(active & ~fits[:, None, None], jnp.nan, weights)
        return (pools, held), ((weights[..., None] * values).sum(2), weights)

    ((keys, values), held), (out, weights) = lax.scan(step, ([cache.keys, cache.values], past), jnp.arange(t))
    out = out.swapaxes(0, 1)
    if offsets is not None:
        out = jnp.zeros((1, t, h, p), wide).at[0, jnp.where(real, packed, t)].add(out, mode="drop")
    if out_scale is None:
        out = out.astype(q.dtype)
    else:
        out = jnp.round(out * jnp.asarray(out_scale, wide)).clip(-128, 127).astype(jnp.int8)
    if k is not None:
        cache = dataclasses.replace(cache, keys=keys, values=values, lengths=held)
    return (out, cache, jnp.moveaxis(weights, 0, 2)) if return_weights else (out, cache)


def _range(size: int) -> Array:
    return jnp.arange(size, dtype=jnp.int32)


def _wide(dtype: Any) -> Any:
    return jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32


def _unpack(x: Any, tokens: Array) -> Any:
    if hasattr(x, "gain"):
        return dataclasses.replace(x, value=_unpack(x.value, tokens))
    return None if x is None else jnp.asarray(x)[0].take(tokens, axis=0, mode="clip")


def _affine(x: Any) -> Any:
    if not hasattr(x, "gain"):
        return None if x is None else jnp.asarray(x)
    value = jnp.asarray(x.value)
    dtype = x.dtype or (jnp.bfloat16 if value.dtype == jnp.int8 else value.dtype)
    scale, bias, gain = (
        jnp.broadcast_to(default if term is None else term, value.shape).astype(_wide(dtype))
        for term, default in ((x.scale, 1), (x.bias, 0), (x.gain, 1))
    )
    return ((value.astype(_wide(dtype)) * scale + bias) * gain).astype(dtype)


def _rotate(rope: Any, x: Array, positions: Array) -> Array:
    pair, wide = np.arange(rope.dim // 2), _wide(x.dtype)
    if rope.cos is None:
        frequencies = rope.base ** (-2 * pair / rope.dim) if rope.frequencies is None else rope.frequencies
        angle = (positions.astype(jnp.float32)[..., None] * jnp.asarray(frequencies, jnp.float32)[None, None]).astype(
            wide
        )
        cos, sin = jnp.cos(angle), jnp.sin(angle)
    else:
        inside = ((positions >= 0) & (positions < len(rope.cos)))[..., None]
        cos, sin = (jnp.where(inside, jnp.asarray(table, wide)[positions], jnp.nan) for table in (rope.cos, rope.sin))
    i, j = (2 * pair, 2 * pair + 1) if rope.interleaved else (pair, pair + len(pair))
    y, cos, sin = x.astype(wide), rope.scale * cos[:, :, None], rope.scale * sin[:, :, None]
    y = y.at[..., i].set(y[..., i] * cos - y[..., j] * sin).at[..., j].set(y[..., j] * cos + y[..., i] * sin)
    return y.astype(x.dtype)


def _stored(x: Array, scale: Array, pool: Array) -> Array:
    if pool.dtype.itemsize > 1:
        return x.astype(pool.dtype)
    x = x.astype(_wide(x.dtype)) / scale.astype(_wide(x.dtype))
    return (jnp.round(x).clip(-128, 127) if pool.dtype == jnp.int8 else x.clip(-448, 448)).astype(pool.dtype)
