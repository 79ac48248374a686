"""The operands and scratch of the kernels in `ffi/flash_attention`, whose `params.h` gives the layouts."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler

_SUMMARY_TOKENS = 64
_SUMMARY_WORDS = 8


def forward(
    wanted: Types, *, q: Array, k: Array, v: Array, key_range: Array, query_range: Array, scale: float
) -> Arrays:
    """Returns `out`, and if it is wanted the residual `statistics`, which is float32 of shape (b, h, t, 2)."""
    operands = {"q": q, "k": k, "v": v, "key_range": key_range, "query_range": query_range}
    results = {
        "out": jax.ShapeDtypeStruct(q.shape, q.dtype),
        "statistics": wanted.get("statistics"),
        "job_counter": jax.ShapeDtypeStruct((), jnp.int32),
    }
    return call_handler("flash_attention_forward", operands, results | _summaries(q, k), scale=float(scale))


def _summaries(q: Array, k: Array) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        name: jax.ShapeDtypeStruct((x.shape[0], -(-x.shape[1] // _SUMMARY_TOKENS), _SUMMARY_WORDS), jnp.int32)
        for name, x in (("query_summaries", q), ("key_summaries", k))
    }
