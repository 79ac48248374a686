"""Chooses between the kernels in `ffi/delta`, and gives them operands of the dtypes that they take."""

from typing import Any

import jax.numpy as jnp

from jax_ssm._core.call import Arrays, Types
from jax_ssm._ops.delta import chunked, step
from jax_ssm._ops.delta.xla import SHORTEST_16_BIT_KEY
from jax_ssm._ops.matrix_state import has_few_tokens, in_one_dtype


def forward(wanted: Types, **arguments: Any) -> Arrays:
    if has_few_tokens(arguments):
        return step.forward(wanted, **in_one_dtype(arguments, chunked.TENSOR_CORE_OPERANDS))
    return chunked.forward(wanted, **_for_tensor_cores(arguments))


def backward(wanted: Types, **arguments: Any) -> Arrays:
    arguments = {"d_y": jnp.zeros_like(arguments["x"])} | arguments
    return chunked.backward(wanted, **_for_tensor_cores(arguments))


def _for_tensor_cores(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments["k"].shape[3] < SHORTEST_16_BIT_KEY:
        arguments = arguments | {"x": arguments["x"].astype(jnp.float32)}
    return in_one_dtype(arguments, chunked.TENSOR_CORE_OPERANDS)
