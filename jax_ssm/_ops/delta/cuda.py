"""Chooses between the kernels in `ffi/delta`, and gives them operands of the dtypes that they take."""

from typing import Any

import jax.numpy as jnp

from jax_ssm._core.call import Arrays, Types
from jax_ssm._ops.delta import chunked, step
from jax_ssm._ops.matrix_state import has_few_tokens, in_one_dtype


def forward(wanted: Types, **arguments: Any) -> Arrays:
    kernels = step if has_few_tokens(arguments) else chunked
    return kernels.forward(wanted, **in_one_dtype(arguments, chunked.TENSOR_CORE_OPERANDS))


def backward(wanted: Types, **arguments: Any) -> Arrays:
    arguments = {"d_y": jnp.zeros_like(arguments["x"])} | arguments
    return chunked.backward(wanted, **in_one_dtype(arguments, chunked.TENSOR_CORE_OPERANDS))
