"""Chooses between the kernels in `ffi/ssd`, and gives them operands of the dtypes that they take."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.sequences.cuda import sequences_per_row
from jax_ssm._ops.ssd import chunked, step

_MAX_SIZE = 256
_FEW_TOKENS = 16  # a slot for each token needs the token-by-token kernel, and is allowed up to here
_FEW_ON_AVERAGE = 2


def obstacle(sizes: Mapping[str, int]) -> str | None:
    large = [f"{letter} is {sizes[letter]}" for letter in "pn" if sizes[letter] > _MAX_SIZE]
    return f"{' and '.join(large)}, past the kernels' limit of {_MAX_SIZE}" if large else None


def forward(wanted: Types, **arguments: Any) -> Arrays:
    t, sequences = arguments["x"].shape[1], sequences_per_row(arguments.get("offsets"))
    kernels = step if t <= max(_FEW_TOKENS, _FEW_ON_AVERAGE * sequences) else chunked
    return kernels.forward(wanted, **_in_one_dtype(arguments))


def backward(wanted: Types, **arguments: Any) -> Arrays:
    return chunked.backward(wanted, **_in_one_dtype({"d_y": jnp.zeros_like(arguments["x"])} | arguments))


def _in_one_dtype(arguments: dict[str, Any]) -> dict[str, Any]:
    """Casts what goes through the tensor cores to the dtype of `x`, unless that is float16 and might overflow."""
    names = arguments.keys() & {"x", "z", "B", "C", "d_y"}
    dtype = arguments["x"].dtype
    if dtype == jnp.float16 and any(arguments[name].dtype != dtype for name in names):
        dtype = jnp.float32
    return arguments | {name: arguments[name].astype(dtype) for name in names}
