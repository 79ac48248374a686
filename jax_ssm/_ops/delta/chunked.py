"""The operands and scratch of the chunked kernels. `ffi/delta/chunked.h` says what each buffer holds."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.buffers import Buffers, buffer_like, floats
from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._core.sequences.cuda import chunks_per_row, kernel_operands, sequences_per_row
from jax_ssm._ops.delta.xla import EPSILON
from jax_ssm._ops.matrix_state import padded

TENSOR_CORE_OPERANDS = ("x", "q", "k", "d_y")

_CHUNK = 64
_FACTORS = (6, _CHUNK)
_INVERSE = (36, 8, 8)
_SUMS_OVER_P = frozenset({"d_q", "d_k", "d_beta", "d_log_decay"})


def forward(wanted: Types, *, scale: float, normalize: bool, reverse: bool, **operands: Array) -> Arrays:
    """`x`, `q` and `k` have one dtype."""
    attributes = _attributes(operands, scale, normalize, reverse)
    operands, _ = _near_unit_norm(padded(operands, TENSOR_CORE_OPERANDS), normalize)
    buffers = _scratch(operands) | {
        "y": buffer_like(operands["x"]) if "y" in wanted else None,
        "state": wanted.get("state"),
    }
    results = call_handler(
        "delta_forward", kernel_operands(operands, reverse), buffers, in_place=("state",), **attributes
    )
    return {name: results[name][..., : y.shape[-1]] for name, y in wanted.items()}


def backward(wanted: Types, *, scale: float, normalize: bool, reverse: bool, **operands: Array) -> Arrays:
    """`x`, `q`, `k` and `d_y` have one dtype."""
    attributes = _attributes(operands, scale, normalize, reverse)
    operands, powers = _near_unit_norm(padded(operands, TENSOR_CORE_OPERANDS), normalize)
    x, k = operands["x"], operands["k"]
    buffers = _scratch(operands) | {"d_x": buffer_like(x), "d_state": wanted.get("d_state")}
    if wanted.keys() & _SUMS_OVER_P:
        slices = (math.ceil(x.shape[3] / _CHUNK), math.ceil(k.shape[3] / _CHUNK))
        checkpoints = jax.ShapeDtypeStruct((*_chunk_heads(operands), *slices, _CHUNK, _CHUNK), x.dtype)
        buffers |= {"states": checkpoints, "d_states": checkpoints, "residuals": buffer_like(x)}
        buffers |= {"d_q": buffer_like(k), "d_k": buffer_like(k), "d_beta": buffer_like(operands["beta"])}
        buffers["d_log_decay"] = wanted.get("d_log_decay")
    results = call_handler("delta_backward", kernel_operands(operands, reverse), buffers, **attributes)
    for name, power in powers.items():
        if (gradient := f"d_{name}") in wanted:
            results[gradient] = (results[gradient].astype(power.dtype) * power).astype(k.dtype)
    return {name: results[name][..., : y.shape[-1]] for name, y in wanted.items()}


def _attributes(operands: Arrays, scale: float, normalize: bool, reverse: bool) -> dict[str, Any]:
    sizes = {"p": operands["x"].shape[3], "n": operands["k"].shape[3]}
    return {**sizes, "scale": float(scale), "normalize": normalize, "reverse": reverse}


def _chunk_heads(operands: Arrays) -> tuple[int, int, int]:
    b, t, h, _ = operands["x"].shape
    return b, chunks_per_row(t, operands.get("offsets"), _CHUNK), h


def _scratch(operands: Arrays) -> Buffers:
    x, offsets, chunk_heads = operands["x"], operands.get("offsets"), _chunk_heads(operands)
    return {
        "factors": floats(*chunk_heads, *_FACTORS),
        "inverses": jax.ShapeDtypeStruct((*chunk_heads, *_INVERSE), x.dtype),
        "queue": None if offsets is None else jax.ShapeDtypeStruct((x.shape[0], sequences_per_row(offsets)), jnp.int32),
    }


def _near_unit_norm(operands: Arrays, normalize: bool) -> tuple[Arrays, Arrays]:
    """Does most of `normalize` ahead of the kernels in float16, by powers of two, which it also returns.

    The kernels leave `q` and `k` as they are, and multiply other operands by their reciprocal norms. Those products
    could leave the range of float16.
    """
    if not normalize or operands["x"].dtype != jnp.float16:
        return operands, {}
    operands, powers = dict(operands), {}
    for name in "qk":
        vectors = operands[name].astype(jnp.float32)
        scales = lax.rsqrt(jnp.sum(vectors * vectors, axis=-1, keepdims=True) + EPSILON)
        usable = jnp.where(scales > 0, scales, 1)  # padding may hold NaN, and its gradients must stay zero
        powers[name] = lax.reduce_precision(usable, exponent_bits=8, mantissa_bits=0)
        operands[name] = (vectors * powers[name]).astype(jnp.float16)
        operands[f"{name}_scales"] = scales / powers[name]
    return operands, powers
