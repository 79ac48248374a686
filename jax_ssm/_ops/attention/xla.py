"""`decode_attention` and `KVCache.append` in `jax.numpy`: the inputs and the append. `xla_attend.py` attends."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._ops.attention.rope import rotate
from jax_ssm._ops.attention.settings import Settings
from jax_ssm._ops.attention.tokens import Rows, Tokens, capacity, rows_of, tokens_of
from jax_ssm._ops.attention.xla_attend import attend_to_cache


def forward(*, settings: Settings, **operands: Array) -> Arrays:
    """Appends if there is a `k`, and attends if there is a `q`."""
    b, t = operands["q" if "q" in operands else "k"].shape[:2]
    rows = rows_of(operands, t)
    if b * t == 0 or len(rows.past) == 0:
        return _without_tokens(operands, rows)
    tokens = tokens_of(rows, b, t, packed="offsets" in operands)

    stored, fresh = {}, {}
    if "k" in operands:
        for name, new in (("keys", "k"), ("values", "v")):
            x = _input(new, operands, settings, tokens)
            fresh[f"fresh_{name}"] = x = _quantize(x, operands[name].dtype, operands.get(f"{name[:-1]}_scale"))
            stored[name] = _store(operands[name], x, operands, settings, rows, tokens)
    results = stored | {"past": rows.past + rows.count}
    if "q" not in operands:
        return results

    # In a ring, new tokens overwrite cells that earlier ones still see. So there the old cells are read.
    memory = fresh if settings.ring and t > 1 else stored
    results |= attend_to_cache(settings, operands | memory | {"q": _input("q", operands, settings, tokens)})
    if "out_scale" in operands:
        out = results["out"]
        results["out"] = _quantize(out * operands["out_scale"].astype(out.dtype), jnp.dtype(jnp.int8), None)
    return results


def _without_tokens(operands: Arrays, rows: Rows) -> Arrays:
    results = {"keys": operands["keys"], "values": operands["values"], "past": rows.past}
    if "q" not in operands:
        return results
    b, t, h, _ = operands["q"].shape
    return results | {"out": jnp.zeros_like(operands["q"]), "weights": jnp.zeros((b, h, t, capacity(operands)))}


def _like(x: Array, factor: Array) -> Array:
    """`factor` with the dtype and the rank of `x`."""
    return lax.broadcast_to_rank(factor.astype(x.dtype), x.ndim)


def _input(name: str, operands: Arrays, settings: Settings, tokens: Tokens) -> Array:
    """`q`, `k` or `v` after its `Affine` and RoPE."""
    dtype = getattr(settings, f"{name}_dtype")
    x = jnp.where(tokens.real[..., None, None], operands[name], 0).astype(at_least_float32(dtype))
    for term, combine in (("scale", jnp.multiply), ("bias", jnp.add), ("gain", jnp.multiply)):
        if (factor := operands.get(f"{name}_{term}")) is not None:
            by_request = term == "gain" and "offsets" in operands and len(factor) > 1
            x = combine(x, _like(x, factor[tokens.row, 0] if by_request else factor))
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


def _store(cells: Array, new: Array, operands: Arrays, settings: Settings, rows: Rows, tokens: Tokens) -> Array:
    c, size, total = capacity(operands), cells.shape[1], (rows.past + rows.count)[tokens.row]
    kept = tokens.real & (tokens.index >= total - c if settings.ring else tokens.index < c)
    cell = tokens.index % c
    page = operands["table"][tokens.row, cell // size] if "table" in operands else tokens.row
    return cells.at[jnp.where(kept, page, -1), cell % size].set(new, mode="drop", wrap_negative_indices=False)
