"""The operands and scratch of the kernels in `ffi/add_norm`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._ops.add_norm.xla import LEAST_GAIN
from jax_ssm._ops.gated_norm.cuda import count_parts


def forward(wanted: Types, *, x: Array, scale: Array, y: Array | None = None, **attributes: Any) -> Arrays:
    shape = _shape(x)
    operands = {"x": x.reshape(shape), "y": None if y is None else y.reshape(shape), "scale": scale}
    results = {
        "total": jax.ShapeDtypeStruct(shape, jnp.float32) if "total" in wanted else None,
        "normed": jax.ShapeDtypeStruct(shape, jnp.bfloat16),
        "factor": jax.ShapeDtypeStruct(shape[:2], jnp.float32),
    }
    parts = count_parts(shape, most_rows=4)
    return call_handler("add_norm_forward", operands, results, parts=parts, least=LEAST_GAIN, **attributes)


def backward(wanted: Types, *, offset: float, multiplier: float, **operands: Array) -> Arrays:
    shape = _shape(operands["normed"])
    operands["normed"] = operands["normed"].reshape(shape)
    parts = count_parts(shape, most_rows=32 if shape[3] <= 2048 else 128)
    types = {name: wanted.get(name) for name in ("d_x", "d_y")}
    types["d_scale"] = jax.ShapeDtypeStruct((shape[0], parts, shape[3]), jnp.float32)
    results = call_handler("add_norm_backward", operands, types, offset=offset, multiplier=multiplier, least=LEAST_GAIN)
    return results | {"d_scale": results["d_scale"].sum(axis=1)}


def _shape(x: Array) -> tuple[int, int, int, int]:
    """(b, rows, groups, features)."""
    return x.shape[0], math.prod(x.shape[1:-1]), 1, x.shape[-1]
