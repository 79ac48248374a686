"""The operands and scratch of the kernels in `ffi/sample`."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._ops.sample.settings import MAX_LOGPROBS

_PART_STEP = 8192  # the logits that a block of the first kernel loads at a time
_ENOUGH_BLOCKS = 256


def obstacle(vocabulary: int) -> str | None:
    return "the vocabulary has 2**30 tokens or more" if vocabulary >= 2**30 else None


def sample(wanted: Types, **operands: Array) -> Arrays:
    rows, vocabulary = operands["logits"].shape
    part_size = _PART_STEP * -(-vocabulary // (_PART_STEP * max(1, _ENOUGH_BLOCKS // rows)))
    results = {
        "ranges": jax.ShapeDtypeStruct((rows, -(-vocabulary // part_size), 3), jnp.int32),
        "tokens": jax.ShapeDtypeStruct((rows,), jnp.int32),
        "logprobs": jax.ShapeDtypeStruct((rows,), jnp.float32),
        "top_tokens": jax.ShapeDtypeStruct((rows, MAX_LOGPROBS), jnp.int32),
        "top_logprobs": jax.ShapeDtypeStruct((rows, MAX_LOGPROBS), jnp.float32),
        "penalized": jax.ShapeDtypeStruct((rows, vocabulary), jnp.float32) if "counts" in operands else None,
    }
    return call_handler("sample_forward", operands, results, part_size=part_size)
