"""Attention with its append and RoPE, beside cuDNN without them. Shapes are (b, c, h, g, p)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jax_ssm
from benchmarks.harness import Row, case_name, implementations, normal
from jax_ssm import KVCache, Rope

Shape = tuple[int, int, int, int, int]

BATCHED: Shape = (32, 4096, 32, 8, 128)
UNGROUPED: Shape = (8, 4096, 32, 32, 128)
PAGE_SIZE = 16


def inputs(shape: Shape, t: int, held: np.ndarray, dtype: DTypeLike, paged: bool) -> dict[str, Any]:
    """Rows that hold `held` tokens once `t` new ones are in. Each call starts from `past`, so all do the same work."""
    b, c, h, g, p = shape
    cells = (b * c // PAGE_SIZE, PAGE_SIZE, g, p) if paged else (b, c, g, p)
    scale = jnp.float32(1 / 32) if jnp.dtype(dtype).itemsize == 1 else None
    keys, values = (normal(*cells) if scale is None else (normal(*cells) * 32).astype(dtype) for _ in range(2))
    table = np.random.default_rng(0).permutation(cells[0]).astype(np.int32).reshape(b, -1) if paged else None
    return {
        "q": normal(b, t, h, p),
        "k": normal(b, t, g, p),
        "v": normal(b, t, g, p),
        "state": (keys, values),
        "past": jnp.asarray(held - t, jnp.int32),
        "held": jnp.asarray(held, jnp.int32),
        "layout": {"table": None if table is None else jnp.asarray(table), "key_scale": scale, "value_scale": scale},
    }


def row(
    shape: Shape,
    *label: str,
    t: int = 1,
    ragged: bool = False,
    dtype: DTypeLike = jnp.bfloat16,
    paged: bool = False,
    rope: bool = True,
    xla: bool = False,
) -> Row:
    b, c, h, g, p = shape
    held = np.maximum(1, c * np.arange(1, b + 1) ** 3 // b**3) if ragged else np.full(b, c)

    def ours(q: Array, k: Array, v: Array, state: Any, past: Array, held: Array, layout: Any, **options: Any) -> Any:
        cache = KVCache(state[0], state[1], past, **layout)
        out, cache = jax_ssm.decode_attention(q, k, v, cache, rope=Rope(p) if rope else None, **options)
        return out, (cache.keys, cache.values)

    def cudnn(q: Array, k: Array, v: Array, state: Any, held: Array, **_: Any) -> Any:
        if t == c:
            return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn"), state
        lengths = held if ragged else None
        return jax.nn.dot_product_attention(q, *state, key_value_seq_lengths=lengths, implementation="cudnn"), state

    calls = implementations(ours) if xla else implementations(ours, "cuda")
    if dtype == jnp.bfloat16 and not paged and t in (1, c):
        calls["cudnn"] = cudnn
    pairs = int((t * (held - t) + t * (t + 1) // 2).sum())  # of a query's token and a key that it sees
    return Row(
        f"{case_name('attention', shape, *label)}/{'prefill' if t == c else 'step'}",
        lambda: inputs(shape, t, held, dtype, paged),
        calls,
        operations=4 * pairs * h * p,
        bytes=2 * int(held.sum()) * g * p * jnp.dtype(dtype).itemsize + 4 * b * t * (h + g) * p,
        stateful=True,
    )


def packed_row(shape: Shape) -> Row:
    """One paged call for `b - 1` requests of one token and a prompt of `c`, beside a call for each of the two kinds."""
    b, c, h, g, p = shape

    def packed_inputs() -> dict[str, Any]:
        cache = inputs(shape, 1, np.full(b, c), jnp.bfloat16, paged=True)
        table, past = cache["layout"]["table"], cache["past"].at[-1].set(0)

        def call(rows: slice, *tokens: int) -> dict[str, Any]:
            q, k, v = (normal(*tokens, heads, p) for heads in (h, g, g))
            return {"q": q, "k": k, "v": v, "past": past[rows], "table": table[rows]}

        offsets = jnp.arange(b + 1).at[-1].add(c - 1)
        return {
            "state": cache["state"],
            "together": [call(slice(b), 1, b - 1 + c) | {"offsets": offsets}],
            "apart": [call(slice(b - 1), b - 1, 1), call(slice(b - 1, b), 1, c)],
        }

    def attend(state: Any, past: Array, table: Array, **call: Any) -> Any:
        cache = KVCache(state[0], state[1], past, table=table)
        out, cache = jax_ssm.decode_attention(**call, cache=cache, rope=Rope(p), implementation="cuda")
        return out, (cache.keys, cache.values)

    def serve(which: str, state: Any, **calls: Any) -> Any:
        outs = []
        for call in calls[which]:
            out, state = attend(state, **call)
            outs.append(out)
        return outs, state

    return Row(
        f"{case_name('attention', shape, 'paged')}/packed",
        packed_inputs,
        {"cuda": functools.partial(serve, "together"), "separate": functools.partial(serve, "apart")},
        operations=4 * ((b - 1) * c + c * (c + 1) // 2) * h * p,
        bytes=4 * b * c * g * p + 4 * (b - 1 + c) * (h + g) * p,
        stateful=True,
    )


def rows() -> list[Row]:
    return [
        *(row(shape, xla=True) for shape in ((1, 2048, 32, 8, 128), (1, 32768, 32, 8, 128), BATCHED, UNGROUPED)),
        row((64, 8192, 32, 8, 128), "ragged", ragged=True),
        row(BATCHED, "paged", paged=True),
        *(row(shape, "int8", dtype=jnp.int8) for shape in (BATCHED, UNGROUPED)),
        *(row(shape, "float8", dtype=jnp.float8_e4m3fn) for shape in (BATCHED, UNGROUPED)),
        row((32, 8192, 32, 8, 64)),
        row((32, 8192, 28, 4, 128)),
        row(BATCHED, "draft", t=4),
        row((1, 4096, 32, 8, 128), t=4096, rope=False),
        row((1, 4096, 32, 8, 128), "rope", t=4096),
        row((1, 4096, 32, 8, 128), "paged", t=4096, paged=True, rope=False),
        row((4, 1024, 32, 8, 128), t=1024, rope=False),
        row((1, 4096, 32, 8, 64), t=4096, rope=False),
        row((1, 4096, 28, 4, 128), t=4096, rope=False),
        row((1, 4096, 16, 4, 256), t=4096, rope=False),
        packed_row((201, 2048, 32, 8, 128)),
    ]
