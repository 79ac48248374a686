"""`decode_attention` and `KVCache.append` in `jax.numpy`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._ops.attention.blockwise import attend, over_blocks, precision_for
from jax_ssm._ops.attention.rope import rotate
from jax_ssm._ops.attention.settings import Settings


@dataclass(frozen=True)
class _Tokens:
    past: Array  # (b, 1): the tokens that a row held before the call
    total: Array  # (b, 1): and after it
    index: Array  # (b, t)
    real: Array  # (b, t)


@dataclass(frozen=True)
class _Memory:
    """What a row's queries may see, as columns: its cells, and in a ring the new tokens after them."""

    keys: Array  # (b, columns, g, p)
    values: Array
    index: Array  # (b, columns): negative where there is no token
    lost: Array | None = None  # (b, columns): in a page outside the pool


def forward(*, settings: Settings, **operands: Array) -> Arrays:
    """Appends if there is a `k`, and attends if there is a `q`."""
    tokens = _tokens(operands)
    past, t = tokens.past, tokens.index.shape[1]

    results, fresh = {}, {}
    if "k" in operands:
        for name, new in (("keys", "k"), ("values", "v")):
            x = _input(new, operands, settings, tokens)
            fresh[name] = _quantize(x, operands[name].dtype, operands.get(f"{name[:-1]}_scale"))
            results[name] = _store(operands[name], fresh[name], operands, settings, tokens)
        results["past"] = tokens.total[:, 0]
    if "q" not in operands:
        return results
    if settings.ring and fresh and t > 1:  # new tokens overwrite cells that earlier ones still see
        keys, values = (jnp.concatenate([operands[name], fresh[name]], axis=1) for name in ("keys", "values"))
        memory = _Memory(keys, values, jnp.concatenate([_ring_index(past, _capacity(operands)), tokens.index], axis=1))
    else:
        memory = _read(operands | results, settings, tokens)
    return results | _attend(memory, operands, settings, tokens)


def _tokens(operands: Arrays) -> _Tokens:
    t = operands["q" if "q" in operands else "k"].shape[1]
    past, count = (x[:, None] for x in count_tokens(operands, t))
    token = jnp.arange(t, dtype=jnp.int32)[None]
    return _Tokens(past, past + count if "k" in operands else past, past + token, token < count)


def count_tokens(operands: Arrays, t: int) -> tuple[Array, Array]:
    """Each row's old tokens and real new ones, clipped so that their sum is an int32."""
    past = operands["past"].clip(0, jnp.iinfo(jnp.int32).max - t)
    return past, operands["lengths"].clip(0, t) if "lengths" in operands else jnp.full_like(past, t)


def _capacity(operands: Arrays) -> int:
    return operands["keys"].shape[1] * (operands["table"].shape[1] if "table" in operands else 1)


def _ring_index(total: Array, c: int) -> Array:
    """The index that each cell of a ring holds."""
    return total - 1 - (total - 1 - jnp.arange(c, dtype=jnp.int32)[None]) % c


def _like(x: Array, factor: Array) -> Array:
    """`factor` with the dtype and the rank of `x`."""
    return lax.broadcast_to_rank(factor.astype(x.dtype), x.ndim)


def _input(name: str, operands: Arrays, settings: Settings, tokens: _Tokens) -> Array:
    """`q`, `k` or `v` after its `Affine` and RoPE."""
    dtype = getattr(settings, f"{name}_dtype")
    x = jnp.where(tokens.real[..., None, None], operands[name], 0).astype(at_least_float32(dtype))
    for term, combine in (("scale", jnp.multiply), ("bias", jnp.add), ("gain", jnp.multiply)):
        if f"{name}_{term}" in operands:
            x = combine(x, _like(x, operands[f"{name}_{term}"]))
    angles = {key: operands[key] for key in ("frequencies", "cos", "sin") if key in operands}
    if name == "v" or not angles:
        return x.astype(dtype)
    positions = jnp.where(tokens.real, operands.get("positions", tokens.index), 0)
    return rotate(x.astype(dtype), positions, interleaved=settings.interleaved, scale=settings.rope_scale, **angles)


def _quantize(x: Array, dtype: Any, scale: Array | None) -> Array:
    if dtype.itemsize > 1:
        return x.astype(dtype)
    x = x.astype(at_least_float32(x.dtype))
    x = x if scale is None else x / _like(x, scale[:, None])
    if dtype == jnp.int8:
        return jnp.round(x).clip(-128, 127).astype(dtype)
    largest = float(jnp.finfo(dtype).max)
    return x.clip(-largest, largest).astype(dtype)


def _store(cells: Array, new: Array, operands: Arrays, settings: Settings, tokens: _Tokens) -> Array:
    c, size = _capacity(operands), cells.shape[1]
    kept = tokens.real & (tokens.index >= tokens.total - c if settings.ring else tokens.index < c)
    cell, row = tokens.index % c, jnp.arange(len(new))[:, None]
    page = operands["table"][row, cell // size] if "table" in operands else row
    return cells.at[jnp.where(kept, page, -1), cell % size].set(new, mode="drop", wrap_negative_indices=False)


def _read(operands: Arrays, settings: Settings, tokens: _Tokens) -> _Memory:
    keys, values, b, c = operands["keys"], operands["values"], len(tokens.past), _capacity(operands)
    cell, row = jnp.arange(c, dtype=jnp.int32)[None], jnp.arange(b, dtype=jnp.int32)[:, None]
    index = _ring_index(tokens.total, c) if settings.ring else jnp.broadcast_to(cell, (b, c))
    if "beams" not in operands and "table" not in operands:
        return _Memory(keys, values, index)
    if "beams" in operands:
        width = settings.beam_width
        row = jnp.where(index < tokens.past, row // width * width + operands["beams"].clip(0, width - 1), row)
    size = keys.shape[1]
    page = operands["table"][row, cell // size] if "table" in operands else row
    lost = (page < 0) | (page >= len(keys))
    page = jnp.where(lost, 0, page)
    return _Memory(keys[page, cell % size], values[page, cell % size], index, lost)


def _dequantize(cells: Array, scale: Array | None, own_group: Array | None, dtype: Any) -> Array:
    x = cells.astype(dtype)
    x = x if scale is None else x * _like(x, scale[:, None])
    return x if own_group is None else lax.dynamic_index_in_dim(x, own_group, 2)


def _attend(memory: _Memory, operands: Arrays, settings: Settings, tokens: _Tokens) -> Arrays:
    q = _input("q", operands, settings, tokens)
    (b, t), c, wide = q.shape[:2], _capacity(operands), at_least_float32(q.dtype)
    keys = _dequantize(memory.keys, operands.get("key_scale"), operands.get("own_group"), wide)
    values = _dequantize(memory.values, operands.get("value_scale"), operands.get("own_group"), wide)
    queries, column, appends = q.astype(wide), memory.index[:, None, None], "k" in operands
    reach = min(settings.window or c, c)
    active = tokens.real[..., None] & operands.get("head_mask", jnp.ones((1, 1), bool))[:, None]
    overrun = active & (tokens.index >= c)[..., None] & (appends and not settings.ring)

    def by_column(x: Array) -> Array:
        """From `(b, h, t, c)` to `(b, t, h, columns)`."""
        x = x.swapaxes(1, 2)
        return x if x.shape[3] in (1, column.shape[3]) else jnp.take_along_axis(x, column % c, axis=3)

    def block(cut: Callable[..., Array]) -> Arrays:
        index = cut(tokens.index)[..., None, None]
        seen = (column <= index) & (column > index - reach) if appends else column < tokens.past[..., None, None]
        seen &= (column >= 0) & cut(active & ~overrun)[..., None]
        if "mask" in operands:
            seen &= by_column(cut(operands["mask"], 2))
        bias = by_column(cut(operands["bias"], 2)).astype(wide) if "bias" in operands else jnp.zeros((), wide)
        if "slopes" in operands:
            offset = (column - index).astype(wide)
            bias += _like(offset, operands["slopes"][:, None]) * offset
        if memory.lost is not None:
            bias = jnp.where(memory.lost[:, None, None], jnp.nan, bias)
        out, weights = attend(
            cut(queries),
            keys,
            values,
            seen,
            scale=settings.scale,
            precision=precision_for(q.dtype),
            softcap=settings.softcap,
            bias=bias,
            sinks=operands["sinks"].astype(wide) if "sinks" in operands else None,
        )
        if not settings.return_weights:
            return {"out": out}
        if weights.shape[3] > c:
            new = (jnp.arange(b)[:, None], slice(None), slice(None), tokens.index % c)
            weights = weights[..., :c].at[new].add(jnp.moveaxis(weights[..., c:], 3, 1))
        return {"out": out, "weights": weights}

    results = {name: jnp.where(overrun[..., None], jnp.nan, y) for name, y in over_blocks(block, t).items()}
    if "out_scale" in operands:
        results["out"] = _quantize(results["out"] * operands["out_scale"].astype(wide), jnp.dtype(jnp.int8), None)
    if settings.return_weights:
        results["weights"] = results["weights"].swapaxes(1, 2)
    return results
