"""The operands and scratch of the chunked kernels. `ffi/ssd/chunked.h` says what each buffer holds."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.buffers import Buffers, buffer_like, floats
from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._core.sequences.cuda import chunks_per_row, kernel_operands, sequences_per_row
from jax_ssm._ops.matrix_state import padded
from jax_ssm._ops.step_size import StepSize

TENSOR_CORE_OPERANDS = ("x", "z", "B", "C", "d_y")

_CHUNK = 64
_MULTIPROCESSORS = 132  # work is divided as for an H100 on every card, since lowering may see none
_SHORTEST_CHAINED = 16  # in chunks: on shorter rows, chaining blocks costs more than it saves
_SUMS_OVER_P = frozenset({"d_dt", "d_A", "d_B", "d_C", "d_D", "d_dt_bias"})


def forward(wanted: Types, *, step_size: StepSize, reverse: bool, **operands: Array) -> Arrays:
    """`x`, `z`, `B` and `C` have one dtype."""
    plan = _Plan.of(operands)
    operands = padded(operands, TENSOR_CORE_OPERANDS)
    buffers = plan.chunk_scan_scratch() | {
        "y": buffer_like(operands["x"]) if "y" in wanted else None,
        "state": wanted.get("state"),
    }
    results = call_handler(
        "ssd_forward",
        kernel_operands(operands, reverse),
        buffers,
        in_place=("state",),
        **plan.attributes(step_size, reverse),
    )
    return {name: results[name][..., : y.shape[-1]] for name, y in wanted.items()}


def backward(wanted: Types, *, step_size: StepSize, reverse: bool, **operands: Array) -> Arrays:
    """`x`, `z`, `B`, `C` and `d_y` have one dtype."""
    plan = _Plan.of(operands)
    operands = padded(operands, TENSOR_CORE_OPERANDS)
    x = buffer_like(operands["x"])
    buffers = plan.chunk_scan_scratch() | {"d_x": x if "d_x" in wanted else None, "d_state": wanted.get("d_state")}
    if "z" in operands:
        buffers |= {"d_z": x, "d_ungated": x}
    if wanted.keys() & _SUMS_OVER_P:
        buffers |= _gradient_buffers(plan, operands, "d_D" in wanted)
    results = call_handler(
        "ssd_backward", kernel_operands(operands, reverse), buffers, **plan.attributes(step_size, reverse)
    )

    def finished(name: str, shape: tuple[int, ...]) -> Array:
        y = results[name]
        if name in ("d_B", "d_C"):
            y = y.sum(axis=2)
        elif name == "d_D":
            y = y.sum(axis=(1, 3) if len(shape) == 2 else 1)
        elif len(shape) == 2:
            y = y.sum(axis=1)
        return y[..., : shape[-1]]

    return {name: finished(name, y.shape) for name, y in wanted.items()}


@dataclass(frozen=True)
class _Plan:
    """A call's sizes, and how its work is divided among blocks."""

    b: int
    t: int
    h: int
    p: int
    g: int
    n: int
    chunks: int  # of a row
    sequences: int  # of a row
    packed: bool

    @classmethod
    def of(cls, operands: Arrays) -> "_Plan":
        (b, t, h, p), (g, n), offsets = operands["x"].shape, operands["B"].shape[2:], operands.get("offsets")
        return cls(
            b, t, h, p, g, n, chunks_per_row(t, offsets, _CHUNK), sequences_per_row(offsets), offsets is not None
        )

    @property
    def head_slices(self) -> int:
        """How many slices of 64 channels a group's heads have."""
        return self.h // self.g * math.ceil(self.p / _CHUNK)

    @property
    def time_split_size(self) -> int:
        """How many tokens a block of the chunk scan takes. Splitting a row fills the card, but costs a second scan."""
        blocks, chunks = self.b * self.g * math.ceil(self.head_slices / 2), math.ceil(self.t / _CHUNK)

        def cost(time_splits: int) -> float:  # in the time of one chunk
            scan = _waves(blocks * time_splits) * (math.ceil(chunks / time_splits) + 2)
            return scan if time_splits == 1 else 1.7 * scan + 4

        most = math.ceil(_MULTIPROCESSORS / blocks) if self.packed else _MULTIPROCESSORS  # sequences fill the card too
        return _CHUNK * math.ceil(chunks / min(range(1, min(chunks, most) + 1), key=cost))

    def head_splits(self, parts: int) -> int:
        """How many blocks of the gradient kernel divide a group's head slices. Each writes a partial sum."""
        blocks = self.b * self.chunks * self.g * parts

        def cost(splits: int) -> int:  # in the time of one head slice
            return _waves(blocks * splits) * (math.ceil(self.head_slices / splits) + (2 if splits == 1 else 5))

        return min(range(1, min(self.head_slices, 16) + 1), key=cost)

    def attributes(self, step_size: StepSize, reverse: bool) -> dict[str, Any]:
        sizes = {"p": self.p, "n": self.n, "time_split_size": self.time_split_size}
        return {**sizes, "reverse": reverse, **step_size._asdict()}

    def chunk_scan_scratch(self) -> Buffers:
        buffers: Buffers = {"decays": floats(self.b, self.chunks, self.h, 3, _CHUNK), "flags": _flags(0)}
        cuts = (self.t - 1) // self.time_split_size
        fills_card = self.b * self.g * self.head_slices > _MULTIPROCESSORS
        if self.packed:
            buffers["queue"] = jax.ShapeDtypeStruct((self.b, cuts + self.sequences, 2), jnp.int32)
        if cuts:
            slots = (self.b, 2 * cuts if self.packed else cuts + 1, self.h)
            buffers |= {"time_splits": floats(*slots, self.p, self.n), "kept": floats(*slots)}
        elif not self.packed and fills_card and self.chunks >= _SHORTEST_CHAINED:
            warps = (_MULTIPROCESSORS // 2, 8)
            buffers |= {"chained_blocks": floats(*warps, 16 * 2 * _CHUNK), "flags": _flags(math.prod(warps))}
        return buffers


def _gradient_buffers(plan: _Plan, operands: Arrays, skip: bool) -> Buffers:
    x, A, p = operands["x"], operands["A"], operands["x"].shape[3]
    p_slices, n_slices = math.ceil(plan.p / _CHUNK), math.ceil(plan.n / _CHUNK)
    slices_at_once = span = 2 if x.dtype.itemsize == 2 else 1
    parts, spans = math.ceil(n_slices / slices_at_once), chunks_per_row(plan.t, operands.get("offsets"), span * _CHUNK)
    head_splits, heads = plan.head_splits(parts), (plan.b, plan.chunks, plan.h)
    checkpoints = jax.ShapeDtypeStruct((plan.b, spans, plan.h, n_slices, p, _CHUNK), x.dtype)
    factor = jax.ShapeDtypeStruct(
        (plan.b, plan.t, head_splits, *operands["B"].shape[2:]), x.dtype if head_splits == 1 else jnp.float32
    )
    return {
        "states": checkpoints,
        "d_states": checkpoints,
        "slopes": floats(*heads, p_slices * parts, 2 * _CHUNK + 8),
        "d_B": factor,
        "d_C": factor,
        "d_dt": buffer_like(operands["dt"]),
        "d_A": floats(*A.shape) if A.ndim == 3 else floats(*heads),
        "d_dt_bias": floats(*heads),
        "d_D": floats(plan.b, spans * span, plan.h, p if operands["D"].ndim == 2 else p_slices) if skip else None,
    }


def _waves(blocks: int) -> int:
    return math.ceil(blocks / _MULTIPROCESSORS)


def _flags(count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1 + count,), jnp.int32)  # a counter comes first
