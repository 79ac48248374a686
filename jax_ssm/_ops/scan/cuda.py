"""The operands and scratch of the kernels in `ffi/scan`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.buffers import Buffers
from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._core.sequences.cuda import chunks_per_row, kernel_operands
from jax_ssm._ops.step_size import StepSize

_MAX_STATE = 256
_TILE, CHUNK, _SLICE = 64, 16, 16  # as in ffi/scan/params.h
_WARPS = 4  # of a block
_FEW_TOKENS = 4  # up to here, most of a chunk would be wasted

# Time splits that run at once cost a second pass, so they pay only while a large card would have idle multiprocessors.
_ENOUGH_BLOCKS = 128
_SPLIT_BLOCKS = 1320  # how many blocks to aim for, once time is split
_SHORTEST_TIME_SPLIT = 64
# A packed row's long sequences start first, so one is split only if it exceeds the work of all blocks divided by this.
_WHOLE_FRACTION = 400

# Chained blocks split time at no cost in work, but run one after another. They keep the card full to the end of a pass.
_WAVE = 264  # the blocks of the backward pass that an H100 runs at once
_LONGEST_BACKWARD_CHAIN, _LONGEST_FORWARD_CHAIN = 4, 8  # in blocks
_SHORTEST_CHAINED_BLOCK = 512  # in tokens
_MOST_FORWARD_BLOCKS = 20 * _WAVE


def obstacle(sizes: Mapping[str, int]) -> str | None:
    return f"n is {sizes['n']}, past the kernels' limit of {_MAX_STATE}" if sizes["n"] > _MAX_STATE else None


def forward(wanted: Types, *, step_size: StepSize, reverse: bool, **operands: Array) -> Arrays:
    results = {name: wanted.get(name) for name in ("y", "state", "checkpoints")}
    arguments, options = kernel_operands(operands, reverse), {"reverse": reverse, **step_size._asdict()}
    if "write_each" in operands or (operands["x"].shape[1] <= _FEW_TOKENS and "checkpoints" not in wanted):
        return call_handler("scan_step", arguments, results, in_place=("state",), **options)

    plan, only_state = _Plan.of(operands), wanted.keys() == {"state"}
    if not only_state:
        plan = plan.chain(plan.forward_chain_length)
    results |= plan.scratch(only_state=only_state)
    results["sums"] = plan.by_tile(_TILE) if "y" in wanted and plan.n > _SLICE else None
    return call_handler("scan_forward", arguments, results, in_place=("state",), **plan.attributes(), **options)


def backward(wanted: Types, *, step_size: StepSize, reverse: bool, **operands: Array) -> Arrays:
    plan, only_state = _Plan.of(operands), wanted.keys() == {"d_state"}
    if only_state:
        del operands["checkpoints"]
    else:
        plan = plan.chain(plan.backward_chain_length)
    # The weights that do not vary by token get a partial sum from each time split.
    weights = {name: x for name, x in operands.items() if f"d_{name}" in wanted and name != "state" and x.ndim < 3}
    partial_sums = {f"d_{name}": plan.by_time_split(*x.shape) for name, x in weights.items()}
    scratch = plan.scratch(only_state=only_state) | {
        "d_weights": plan.by_tile(2, _SLICE) if wanted.keys() & {"d_B", "d_C"} - partial_sums.keys() else None,
        "sums": plan.by_tile(3, _TILE) if plan.n > _SLICE and not only_state else None,
    }
    results = call_handler(
        "scan_backward",
        kernel_operands(operands, reverse),
        {**wanted, **partial_sums, **scratch},
        reverse=reverse,
        **plan.attributes(),
        **step_size._asdict(),
    )
    return results | {name: results[name].sum(axis=1) for name in partial_sums}


@dataclass(frozen=True)
class _Plan:
    """How a call is divided into blocks. Each has a tile of channels, and one time split of one sequence."""

    b: int
    t: int
    d: int
    n: int
    tiles: int
    time_split_size: int  # in tokens
    time_splits: int  # of a row
    packed: bool
    chained: bool = False  # whether each time split waits for the state from the one before it

    @classmethod
    def of(cls, operands: Arrays) -> "_Plan":
        (b, t, d), n = operands["x"].shape, operands["A"].shape[1]
        groups = max(x.shape[2] if x.ndim == 4 else 1 for x in (operands["B"], operands["C"]))
        tiles = groups * -(-d // groups // _TILE)
        # With offsets, one sequence may fill its row.
        parts = 1 if b * tiles >= _ENOUGH_BLOCKS else _SPLIT_BLOCKS // (b * tiles)
        size = max(_SHORTEST_TIME_SPLIT, -(-t // (parts * CHUNK)) * CHUNK)
        offsets = operands.get("offsets")
        return cls(b, t, d, n, tiles, size, chunks_per_row(t, offsets, size), packed=offsets is not None)

    @property
    def longest_whole(self) -> int:
        """The most tokens of a sequence that is not split."""
        length = min(self.t, self.b * self.t * self.tiles // _WHOLE_FRACTION) if self.packed else 0
        return max(self.time_split_size, length)

    @property
    def forward_chain_length(self) -> int:
        """Into how many chained blocks the forward pass splits a row."""
        blocks = self.b * self.tiles
        if blocks <= _WAVE:
            return 1
        return min(_LONGEST_FORWARD_CHAIN, self.t // _SHORTEST_CHAINED_BLOCK, _MOST_FORWARD_BLOCKS // blocks)

    @property
    def backward_chain_length(self) -> int:
        """Into how many chained blocks the backward pass splits a row, so that its last wave is nearly full."""
        blocks, chunks = self.b * self.tiles, -(-self.t // CHUNK)

        def cost(length: int) -> int:  # in the time of one chunk
            return -(-blocks * length // _WAVE) * (-(-chunks // length) + 2)

        return min(range(1, _LONGEST_BACKWARD_CHAIN + 1), key=cost)

    def chain(self, length: int) -> "_Plan":
        """Splits each row into `length` chained blocks, unless rows are packed or already split."""
        if length < 2 or self.packed or self.time_splits > 1:
            return self
        time_split_size = -(-self.t // (length * CHUNK)) * CHUNK
        return replace(self, time_split_size=time_split_size, time_splits=-(-self.t // time_split_size), chained=True)

    def attributes(self) -> dict[str, Any]:
        return {"time_split_size": self.time_split_size, "longest_whole": self.longest_whole}

    def by_time_split(self, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.b, self.time_splits, *shape), jnp.float32)

    def by_tile(self, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.b, self.t, self.tiles, *shape), jnp.float32)

    def scratch(self, *, only_state: bool) -> Buffers:
        """The buffers that order the time splits, and that carry a state or its gradient from one to the next."""
        slices = self.by_time_split(self.d, _SLICE) if only_state or self.time_split_size < self.t else None
        warps = self.b * self.time_splits * self.tiles * _WARPS
        flags = jax.ShapeDtypeStruct((1 + warps,), jnp.int32)  # a counter, and then a flag for each warp
        queue = jax.ShapeDtypeStruct((self.b, self.time_splits), jnp.int32) if self.packed and not only_state else None
        return {"starts": slices, "queue": queue} | ({"chain_flags": flags} if self.chained else {"decays": slices})
