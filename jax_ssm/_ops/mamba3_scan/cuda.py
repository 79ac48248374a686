"""The operands and scratch of the chunked kernels. `ffi/mamba3/chunked.h` says what each buffer holds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_ssm._core.buffers import buffer_like, floats
from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._core.sequences.cuda import chunks_per_row, kernel_operands

_MAX_RANK = 8
_TILE, _PAIRS, _WARPS, _VECTOR = 64, 32, 4, 8
_WEIGHTS = 6 * _TILE  # the floats of a chunk
_FACTORS = ("x", "B", "C", "B_bias", "C_bias", "d_y")
_BY_HEAD = ("log_decay", "dt", "now", "later")


def obstacle(rank: int) -> str | None:
    return f"the rank is {rank}, past the kernels' limit of {_MAX_RANK}" if rank > _MAX_RANK else None


def residuals(sizes: Mapping[str, int], dtype: jnp.dtype) -> dict[str, Any]:
    """The fields of `Recurrence` that describe what the forward kernels save for the backward ones."""
    slices = _slices_at_once(dtype)
    tiles = math.ceil(sizes["p"] / _TILE) * math.ceil(sizes["n"] / (slices * _TILE)) * slices
    return {
        "residuals": {
            "weights": (jnp.float32, "bchw"),
            "angles": (jnp.int32, "bchuv"),
            "checkpoints": (dtype, "bchij"),
        },
        "sizes": {
            "w": _WEIGHTS,
            "u": math.ceil(sizes["a"] / _PAIRS),
            "v": _angle_words(dtype),
            "i": tiles,
            "j": _TILE**2,
        },
        "chunk": max(1, _TILE // sizes["r"]),
    }


def forward(wanted: Types, *, reverse: bool, **operands: Array) -> Arrays:
    operands = _prepared(operands, reverse)
    plan = _Plan.of(operands)
    heads, padded = (plan.b, plan.chunks, plan.h), {"y": plan.partial_sums(), "state": plan.state()}
    scratch = {
        "weights": floats(*heads, _WEIGHTS),
        "angles": _array(jnp.int32, *heads, plan.rotated_slices, _angle_words(plan.dtype)),
    }
    buffers = scratch | {name: padded.get(name, y) for name, y in wanted.items()}
    results = call_handler("mamba3_scan_forward", operands, buffers, in_place=("state",), reverse=reverse)
    return _finished(results, wanted, {"y": 2})


def backward(wanted: Types, *, reverse: bool, **operands: Array) -> Arrays:
    operands = _prepared({"d_y": jnp.zeros_like(operands["x"])} | operands, reverse)
    plan = _Plan.of(operands)
    b, t, h, r, slices = plan.b, plan.t, plan.h, plan.r, plan.p_slices
    heads, runs = (b, plan.chunks, h, slices), chunks_per_row(t, operands.get("offsets"), _TILE)
    buffers = {
        "slopes": floats(*heads, plan.parts, 3 * _TILE + 2 * _WARPS),
        "angle_slopes": floats(*heads, plan.rotated_slices, _TILE + _WARPS, _PAIRS),
        **dict.fromkeys(("d_keys", "d_queries"), _array(plan.dtype, b, t, h, slices, r, plan.n)),
        **dict.fromkeys(("d_B", "d_C"), buffer_like(operands["B"])),
        **dict.fromkeys(("d_B_bias", "d_C_bias"), floats(b, runs, slices, h, r, plan.n)),
        **{f"d_{name}": floats(b, t, h) for name in _BY_HEAD},
        "d_x": plan.partial_sums(),
        "d_D": floats(b, plan.chunks, h),
        "d_frequency": floats(b, t, math.ceil(h / _WARPS), plan.a),
    }
    if "d_state" in wanted:
        buffers["d_state"] = plan.state()
    results = call_handler("mamba3_scan_backward", operands, buffers, reverse=reverse)
    return _finished(results, wanted, {"d_x": 2, "d_frequency": 2, "d_D": 1, "d_B_bias": (1, 2), "d_C_bias": (1, 2)})


@dataclass(frozen=True)
class _Plan:
    """A call's sizes, with `p` and `n` padded, and how they divide among blocks."""

    b: int
    t: int
    h: int
    r: int
    p: int
    n: int
    a: int
    dtype: jnp.dtype
    chunks: int  # of a row
    sequences: tuple[int, ...]  # the first axes of the state

    @classmethod
    def of(cls, operands: Arrays) -> "_Plan":
        x, offsets = operands["x"], operands.get("offsets")
        b, t, h, r, p = x.shape
        n, a = operands["B"].shape[4], operands["frequency"].shape[2]
        sequences = (b,) if offsets is None else (b, offsets.shape[1] - 1)
        return cls(b, t, h, r, p, n, a, x.dtype, chunks_per_row(t, offsets, _TILE // r), sequences)

    @property
    def p_slices(self) -> int:
        return math.ceil(self.p / _TILE)

    @property
    def parts(self) -> int:
        """How many blocks divide `n`."""
        return math.ceil(self.n / (_TILE * _slices_at_once(self.dtype)))

    @property
    def rotated_slices(self) -> int:
        return math.ceil(self.a / _PAIRS)

    def partial_sums(self) -> jax.ShapeDtypeStruct:
        """An array like `x` for each part of `n`."""
        return _array(self.dtype, self.b, self.t, self.parts, self.h, self.r, self.p)

    def state(self) -> jax.ShapeDtypeStruct:
        return floats(*self.sequences, self.h, self.p, self.n)


def _slices_at_once(dtype: jnp.dtype) -> int:
    return 2 if dtype.itemsize == 2 else 1


def _angle_words(dtype: jnp.dtype) -> int:
    """Of one slice of a chunk."""
    return _PAIRS * (_TILE * dtype.itemsize // 4 + 1)


def _prepared(operands: Arrays, reverse: bool) -> Arrays:
    """The kernels take `p` and `n` in multiples of 8, and whatever is not a factor of their products in float32."""
    operands = operands | {name: operands[name].astype(operands["x"].dtype) for name in operands.keys() & _FACTORS}
    for name in operands.keys() & {*_BY_HEAD, "frequency", "D", "state", "d_state"}:
        operands[name] = operands[name].astype(jnp.float32)
    for name in operands.keys() & {*_FACTORS, "state", "d_state"}:
        shape, padded = operands[name].shape, 1 if name in _FACTORS else 2
        widths = [(0, -size % _VECTOR * (i >= len(shape) - padded)) for i, size in enumerate(shape)]
        operands[name] = jnp.pad(operands[name], widths)
    return kernel_operands(operands, reverse)


def _finished(results: Arrays, wanted: Types, partial_axes: dict[str, int | tuple[int, ...]]) -> Arrays:
    """Adds up the partial sums, and drops the padding."""
    sums = results | {name: results[name].sum(partial_axes[name]) for name in wanted.keys() & partial_axes}
    return {name: sums[name][tuple(map(slice, y.shape))] for name, y in wanted.items()}


def _array(dtype: DTypeLike, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)
