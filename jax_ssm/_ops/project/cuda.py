"""The operands of the kernel in `ffi/project`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._ops.project import xla

FEW_ROWS = 8
MANY_ROWS = 64  # of 16-bit matrices, in three kernels. Those gain on XLA only where a layer's kernels overlap.
_MAX_MATRICES = 8
_FEWEST_WARPS = 8  # of a block; they are shared out evenly among the groups of the norm
_MOST_OWN_ROWS, _MOST_OWN_BYTES = 4, 40 << 10  # of an input that every block prepares for itself, in shared memory
_INPUT_VECTOR = 8  # features are loaded this many at a time
_RUN, _MOST_BLOCKS = 128, 192  # with many rows: the columns of a partial sum, and the blocks that have room for theirs


def serves(operands: Arrays, settings: xla.Settings, most_rows: int = FEW_ROWS) -> bool:
    """Whether the call is one that the kernel is made for."""
    kernels = xla.matrices(operands)
    *rows, k = operands["x"].shape
    dtypes = {settings.dtype, *(x.dtype for x in operands.values())}
    return (
        all(dtype in (jnp.float32, jnp.bfloat16, jnp.float16) for dtype in dtypes)
        and 0 < math.prod(rows) <= (most_rows if kernels[0].dtype.itemsize == 2 else FEW_ROWS)
        and _FEWEST_WARPS % settings.groups == 0
        and k % (_INPUT_VECTOR * settings.groups) == 0
        and len(kernels) <= _MAX_MATRICES
        and all(kernel.size and kernel.shape[1] * kernel.dtype.itemsize % 16 == 0 for kernel in kernels)
    )


def forward(wanted: Types, *, settings: xla.Settings, **operands: Array) -> Arrays:
    kernels, rows = xla.matrices(operands), operands["x"].shape[0]
    if rows > FEW_ROWS:  # `vmap` has folded its axis into the rows
        return xla.forward(**operands, settings=settings)
    dtype = next(iter(wanted.values())).dtype
    results = {f"y{i}": jax.ShapeDtypeStruct((rows, kernel.shape[1]), dtype) for i, kernel in enumerate(kernels)}
    return call_handler("project_forward", operands, results | scratch(rows, kernels), **attributes(settings))


def scratch(rows: int, kernels: Sequence[Array], prefix: str = "") -> dict[str, jax.ShapeDtypeStruct]:
    """Room for the input after its gate and norm, if it is large enough for a kernel of its own to prepare it.

    Two blocks may then share a sum, and meet in "exchange". With many rows, the blocks leave "partials".
    """
    kernel = kernels[0]
    if rows > FEW_ROWS:
        runs = sum(-(-each.shape[1] // _RUN) for each in kernels)
        return {
            f"{prefix}prepared": jax.ShapeDtypeStruct((rows, len(kernel)), kernel.dtype),
            f"{prefix}partials": jax.ShapeDtypeStruct((runs + _MOST_BLOCKS, rows, _RUN), jnp.float32),
        }
    if rows <= _MOST_OWN_ROWS and rows * len(kernel) * kernel.dtype.itemsize <= _MOST_OWN_BYTES:
        return {}
    return {
        f"{prefix}prepared": jax.ShapeDtypeStruct((FEW_ROWS * len(kernel),), kernel.dtype),
        f"{prefix}exchange": jax.ShapeDtypeStruct((rows, kernel.shape[1]), jnp.int32),
    }


def attributes(settings: xla.Settings, prefix: str = "") -> dict[str, Any]:
    return {
        f"{prefix}groups": settings.groups,
        f"{prefix}epsilon": settings.epsilon,
        f"{prefix}offset": settings.offset,
        f"{prefix}multiplier": settings.multiplier,
        f"{prefix}to_bfloat16": bool(settings.dtype == jnp.bfloat16),
        f"{prefix}to_float16": bool(settings.dtype == jnp.float16),
    }
