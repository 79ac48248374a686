"""The operands and scratch of the kernels in `ffi/flash_attention`, whose `params.h` gives the layouts."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.buffers import buffer_like
from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler

_SUMMARY_TOKENS = 64
_SUMMARY_WORDS = 8
_TILE_STATISTICS_WORDS = 196
_BACKWARD_KERNELS = 3


def forward(
    wanted: Types, *, q: Array, k: Array, v: Array, key_range: Array, query_range: Array, scale: float
) -> Arrays:
    """Returns `out` and the residuals: `saved_out`, and if it is wanted `statistics`, of shape (b, h, t, 2)."""
    operands = {"q": q, "k": k, "v": v, "key_range": key_range, "query_range": query_range}
    results = {
        "out": buffer_like(q),
        "statistics": wanted.get("statistics"),
        "job_counter": jax.ShapeDtypeStruct((), jnp.int32),
    }
    found = call_handler("flash_attention_forward", operands, results | _summaries(q, k), scale=float(scale))
    return found | {"saved_out": found["out"]}


def backward(wanted: Types, *, scale: float, **operands: Array) -> Arrays:
    """Takes the operands of `forward`, its residuals and `d_out`. Returns all three gradients."""
    q, k = operands["q"], operands["k"]
    if not q.size:
        return {f"d_{name}": jnp.zeros_like(operands[name]) for name in "qkv"}
    query_tiles, key_tiles = ((x.shape[0], x.shape[2], -(-x.shape[1] // _SUMMARY_TOKENS)) for x in (q, k))
    results = {f"d_{name}": jax.ShapeDtypeStruct(operands[name].shape, q.dtype) for name in "qkv"} | {
        "tile_statistics": jax.ShapeDtypeStruct((*query_tiles, _TILE_STATISTICS_WORDS), jnp.float32),
        "query_jobs": jax.ShapeDtypeStruct(query_tiles, jnp.int32),
        "key_jobs": jax.ShapeDtypeStruct(key_tiles, jnp.int32),
        "job_counters": jax.ShapeDtypeStruct((_BACKWARD_KERNELS,), jnp.int32),
    }
    return call_handler("flash_attention_backward", operands, results | _summaries(q, k), scale=float(scale))


def _summaries(q: Array, k: Array) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        name: jax.ShapeDtypeStruct((x.shape[0], -(-x.shape[1] // _SUMMARY_TOKENS), _SUMMARY_WORDS), jnp.int32)
        for name, x in (("query_summaries", q), ("key_summaries", k))
    }
