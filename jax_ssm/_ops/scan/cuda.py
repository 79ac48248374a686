"""The operands and scratch of the kernels in `ffi/scan`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._core.sequences.cuda import chunks_per_row, kernel_operands
from jax_ssm._ops.step_size import StepSize

_MAX_STATE = 256
_TILE, CHUNK, _SLICE = 64, 16, 16  # as in ffi/scan/params.h
_WARPS = 4  # of a block
_FEW_TOKENS = 4  # up to here, most of a chunk would be wasted

# Splitting time costs a second pass, so it pays only while a large card would have fewer blocks than multiprocessors.
_ENOUGH_BLOCKS = 128
_SPLIT_BLOCKS = 1320
_SHORTEST_SEGMENT = 64
# A packed row's long sequences start first, so one is split only if it is more than this share of all blocks' work.
_WHOLE_SHARES = 400

# A relay cuts time at no cost in work, but its legs run one after another. It keeps the card full to a pass's end.
_WAVE = 264  # blocks of the backward pass
_MOST_BACKWARD_LEGS, _MOST_FORWARD_LEGS = 4, 8
_SHORTEST_LEG, _MOST_FORWARD_BLOCKS = 512, 20 * _WAVE


def obstacle(sizes: Mapping[str, int]) -> str | None:
    return f"n is {sizes['n']}, past the kernels' limit of {_MAX_STATE}" if sizes["n"] > _MAX_STATE else None


def forward(wanted: Types, *, step_size: StepSize, reverse: bool, **operands: Array) -> Arrays:
    results = {name: wanted.get(name) for name in ("y", "state", "checkpoints")}
    arguments, options = kernel_operands(operands, reverse), {"reverse": reverse, **step_size._asdict()}
    if "write_each" in operands or (operands["x"].shape[1] <= _FEW_TOKENS and "checkpoints" not in wanted):
        return call_handler("scan_step", arguments, results, in_place=("state",), **options)

    plan, only_state = _Plan.of(operands), wanted.keys() == {"state"}
    if not only_state:
        plan = plan.relay(plan.forward_legs)
    results |= plan.scratch(only_state=only_state)
    results["sums"] = plan.by_tile(_TILE) if "y" in wanted and plan.n > _SLICE else None
    return call_handler(
        "scan_forward", arguments, results, in_place=("state",), segment=plan.segment, whole=plan.whole, **options
    )


def backward(wanted: Types, *, step_size: StepSize, reverse: bool, **operands: Array) -> Arrays:
    plan, only_state = _Plan.of(operands), wanted.keys() == {"d_state"}
    if only_state:
        del operands["checkpoints"]
    else:
        plan = plan.relay(plan.backward_legs)
    # The weights that do not vary by token get a partial sum from each segment.
    weights = {name: x for name, x in operands.items() if f"d_{name}" in wanted and name != "state" and x.ndim < 3}
    shares = {f"d_{name}": plan.by_segment(*x.shape) for name, x in weights.items()}
    scratch = plan.scratch(only_state=only_state) | {
        "d_weights": plan.by_tile(2, _SLICE) if wanted.keys() & {"d_B", "d_C"} - shares.keys() else None,
        "sums": plan.by_tile(3, _TILE) if plan.n > _SLICE and not only_state else None,
    }
    results = call_handler(
        "scan_backward",
        kernel_operands(operands, reverse),
        {**wanted, **shares, **scratch},
        segment=plan.segment,
        whole=plan.whole,
        reverse=reverse,
        **step_size._asdict(),
    )
    return results | {name: results[name].sum(axis=1) for name in shares}


@dataclass(frozen=True)
class _Plan:
    """How a call is cut into blocks: each has a tile of channels, and a segment of one sequence."""

    b: int
    t: int
    d: int
    n: int
    tiles: int
    segment: int  # tokens
    segments: int  # of a row
    packed: bool
    relayed: bool = False  # whether the segments are legs

    @classmethod
    def of(cls, operands: Arrays) -> "_Plan":
        (b, t, d), n = operands["x"].shape, operands["A"].shape[1]
        groups = max(x.shape[2] if x.ndim == 4 else 1 for x in (operands["B"], operands["C"]))
        tiles = groups * -(-d // groups // _TILE)
        # With offsets, one sequence may fill its row.
        parts = 1 if b * tiles >= _ENOUGH_BLOCKS else _SPLIT_BLOCKS // (b * tiles)
        segment = max(_SHORTEST_SEGMENT, -(-t // (parts * CHUNK)) * CHUNK)
        offsets = operands.get("offsets")
        return cls(b, t, d, n, tiles, segment, chunks_per_row(t, offsets, segment), packed=offsets is not None)

    @property
    def whole(self) -> int:
        """The most tokens of a sequence that is not cut into segments."""
        share = min(self.t, self.b * self.t * self.tiles // _WHOLE_SHARES) if self.packed else 0
        return max(self.segment, share)

    @property
    def forward_legs(self) -> int:
        blocks = self.b * self.tiles
        return min(_MOST_FORWARD_LEGS, self.t // _SHORTEST_LEG, _MOST_FORWARD_BLOCKS // blocks) if blocks > _WAVE else 1

    @property
    def backward_legs(self) -> int:
        blocks, chunks = self.b * self.tiles, -(-self.t // CHUNK)

        def cost(legs: int) -> int:  # in the time of one chunk
            return -(-blocks * legs // _WAVE) * (-(-chunks // legs) + 2)

        return min(range(1, _MOST_BACKWARD_LEGS + 1), key=cost)

    def relay(self, legs: int) -> "_Plan":
        """Cuts rows into legs, unless they are packed or cut already."""
        if legs < 2 or self.packed or self.segments > 1:
            return self
        segment = -(-self.t // (legs * CHUNK)) * CHUNK
        return replace(self, segment=segment, segments=-(-self.t // segment), relayed=True)

    def by_segment(self, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.b, self.segments, *shape), jnp.float32)

    def by_tile(self, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.b, self.t, self.tiles, *shape), jnp.float32)

    def scratch(self, *, only_state: bool) -> dict[str, jax.ShapeDtypeStruct | None]:
        """What orders the segments, and what takes a state, or its gradient, from one to the next."""
        slices = self.by_segment(self.d, _SLICE) if only_state or self.segment < self.t else None
        flags = jax.ShapeDtypeStruct((1 + self.b * self.segments * self.tiles * _WARPS,), jnp.int32)
        queue = jax.ShapeDtypeStruct((self.b, self.segments), jnp.int32) if self.packed and not only_state else None
        return {"starts": slices, "queue": queue} | ({"relay": flags} if self.relayed else {"decays": slices})
