"""Checks the sequence options and passes them to the primitive in one normal form.

With `s` sequences in each row (1 without `offsets`), an implementation gets those of these operands that apply:

  state        (b, ...), (b, s, ...) with offsets, or the pool (m, ...) with slots
  lengths      (b,)
  segment_ids  (b, t)
  offsets      (b, s + 1)
  reset        (b, s)
  read, write  (b, s), the slots
  write_each   (b, t), in place of write

It also gets the attribute `reverse`, and returns "y" and "state". Rows with offsets are several only under `vmap`.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_ssm._core import sharding
from jax_ssm._core.call import Arrays, Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import widest
from jax_ssm._core.primitive import Operands, Results, run
from jax_ssm._core.sequences.context import AxisName, Memory, split_scan
from jax_ssm._core.sequences.cuda import chunks_per_row
from jax_ssm._core.sequences.xla import select
from jax_ssm._core.signature import Port, Signature

Slots = ArrayLike | tuple[ArrayLike, ArrayLike]

MAX_DRAFT = 16  # the most tokens whose states can each be stored
_SPLIT_OPTIONS = ("state", "reset", "lengths", "segment_ids")  # those that work when time is split
_MAX_TOKENS = 2**30  # the kernels number tokens in int32, with a bit to spare


@dataclass(frozen=True)
class Sequences:
    """The checked options of one call."""

    count: int  # of sequences
    state: Array | None = None  # (m, ...), as the user gave it
    lengths: Array | None = None
    segment_ids: Array | None = None
    offsets: Array | None = None
    reset: Array | None = None
    read: Array | None = None
    write: Array | None = None
    write_each: Array | None = None
    reverse: bool = False
    time_axis_name: AxisName | None = None


# What `check_sequences` takes beside `state`, for a private op that forwards only the options that it was given.
NO_OPTIONS: dict[str, Any] = dict.fromkeys(("reset", "lengths", "segment_ids", "offsets", "slots")) | {"reverse": False}


def check_sequences(
    check: Arguments,
    state_letters: str,
    *,
    state: ArrayLike | None,
    reset: ArrayLike | None,
    lengths: ArrayLike | None,
    segment_ids: ArrayLike | None,
    offsets: ArrayLike | None,
    slots: Slots | None,
    reverse: bool,
    time_axis_name: AxisName | None = None,
) -> Sequences:
    """Checks the options against the sizes of `b`, `t` and `state_letters`, the axes of one state, in `check`."""
    layouts = {"lengths": lengths, "segment_ids": segment_ids, "offsets": offsets}
    given = [name for name, value in layouts.items() if value is not None]
    if len(given) > 1:
        check.fail(f"got {' and '.join(given)}. Pass at most one of lengths, segment_ids and offsets.")

    found: dict[str, Any] = {"reverse": check.flag("reverse", reverse)}
    if time_axis_name is not None:
        if offsets is not None or slots is not None:
            name, instead = ("offsets", "segment_ids") if slots is None else ("slots", "state=pool[slots]")
            check.fail(f"{name} does not work with time_axis_name. Pass {instead} instead.")
        found["time_axis_name"] = check_time_axis(check, time_axis_name)
    each = "b"  # the letter that counts sequences
    if lengths is not None:
        found["lengths"] = check.indices("lengths", lengths, "b")
    if segment_ids is not None:
        found["segment_ids"] = check.segment_ids(segment_ids, "bt")
    if offsets is not None:
        found["offsets"], each = check_offsets(check, offsets), "s"
    if reset is not None:
        found["reset"] = check.boolean("reset", reset, each)
    if slots is not None:
        if state is None:
            check.fail("slots index a pool, but state is None. Pass the pool as state.")
        found |= _check_slots(check, slots, each, found["reverse"])
    found["state"] = check.optional("state", state, (each if slots is None else "m") + state_letters)
    if slots is not None:
        check.nonempty("state", "m")
    return Sequences(check.sizes[each], **found)


def check_time_axis(check: Arguments, name: AxisName | None) -> AxisName | None:
    try:
        lax.axis_size(() if name is None else name)
    except (NameError, TypeError):
        check.fail(
            f"time_axis_name is {name!r}, which is no axis of an enclosing shard_map. Call it inside one, "
            "or on an Explicit mesh shard the inputs on time and leave time_axis_name out."
        )
    return name


def check_offsets(check: Arguments, value: ArrayLike) -> Array:
    """Also sets the size of `s`."""
    offsets = check.indices("offsets", value)
    if offsets.ndim != 1 or offsets.size == 0:
        check.fail(f"offsets has shape {offsets.shape}, but must be (s + 1,) for s sequences.")
    if check.sizes["b"] != 1:
        first, rows = next(iter(check.letters), "x"), check.sizes["b"]
        check.fail(f"offsets needs a batch of 1, but {first} has {rows} rows. Join them, or use segment_ids.")
    check.sizes["s"] = offsets.size - 1
    return sharding.gathered(offsets, 0)


def _check_slots(check: Arguments, slots: Slots, each: str, reverse: bool) -> dict[str, Array]:
    if not isinstance(slots, tuple):
        return dict.fromkeys(("read", "write"), check.indices("slots", slots, each))
    if len(slots) != 2:
        check.fail(f"slots is a tuple of {len(slots)}. Pass one array, or the pair (read, write).")
    read, write = check.indices("slots[0]", slots[0], each), check.indices("slots[1]", slots[1], each, "bt")
    if write.ndim == 1:
        return {"read": read, "write": write}
    if each == "s" or reverse:
        check.fail(
            "slots[1] has a slot for each token, which works with neither offsets nor reverse. Give one a sequence."
        )
    if check.sizes["t"] > MAX_DRAFT:
        check.fail(f"slots[1] has a slot for each of {check.sizes['t']} tokens. Pass at most {MAX_DRAFT} at a time.")
    return {"read": read, "write_each": write}


@dataclass(frozen=True)
class Recurrence:
    """One call of a recurrent op, less its sequence options. The fields not listed are those of `primitive.run`.

    Attributes:
      operands: Starts with "x", whose first axes are (b, t). The letters m, o and s are taken.
      y: The letters of the output.
      y_dtype: Its dtype; by default that of x.
      state: The dtype of a state that starts from zero, and the letters of one sequence's state.
      memory: Lets time be split among devices.
      chunk: If given, the letter c counts the chunks of this many tokens in a row, for residuals.
    """

    op: Op
    operands: Operands
    y: str
    state: tuple[DTypeLike, str]
    implementation: Implementation
    split: str = "bh"
    attributes: Mapping[str, Hashable] | None = None
    sizes: Mapping[str, int] | None = None
    residuals: Results | None = None
    obstacle: str | None = None
    memory: Memory | None = None
    chunk: int | None = None
    y_dtype: DTypeLike | None = None

    def __call__(self, sequences: Sequences) -> tuple[Array, Array]:
        arrays = {name: x for name, (x, _) in self.operands.items() if x is not None}
        arrays |= {name: x for name in _SPLIT_OPTIONS if (x := getattr(sequences, name)) is not None}
        if sequences.time_axis_name is not None:
            return self._on_shard(arrays, sequences.time_axis_name, sequences.reverse)
        explicit = jax.typeof(arrays["x"]).sharding.spec[1]
        if explicit and self.memory and sequences.offsets is None and sequences.read is None:
            return self._on_explicit_axes(arrays, sequences.reverse)
        results = self.with_states(sequences, {})
        return results["y"], results["state"]

    def _on_shard(self, arrays: Arrays, axis: AxisName, reverse: bool) -> tuple[Array, Array]:
        assert self.memory
        dtype = arrays["state"].dtype if "state" in arrays else self.state[0]
        between = widest(dtype, self.state[0])  # a narrow state is rounded once, not at every border

        def local(arrays: Arrays) -> tuple[Array, Array]:
            operands = {name: (arrays.get(name), letters) for name, (_, letters) in self.operands.items()}
            options = {name: arrays[name] for name in _SPLIT_OPTIONS if name in arrays}
            call = replace(self, operands=operands, state=(between, self.state[1]))
            results = call.with_states(Sequences(len(arrays["x"]), **options, reverse=reverse), {})
            return results["y"], results["state"]

        arrays = dict(arrays)
        reset = arrays.pop("reset", None)
        if "state" in arrays:
            arrays["state"] = (arrays["state"] if reset is None else select(~reset, arrays["state"], 0)).astype(between)
        y, state = split_scan(local, self.memory, arrays, axis, reverse)
        return y, state.astype(dtype)

    def _on_explicit_axes(self, arrays: Arrays, reverse: bool) -> tuple[Array, Array]:
        letters = {name: own for name, (_, own) in self.operands.items()}
        letters |= {"state": "b" + self.state[1], "reset": "b", "lengths": "b", "segment_ids": "bt"}
        operands = tuple(Port(name, letters[name], x.dtype) for name, x in arrays.items())
        results = Port("y", self.y, arrays["x"].dtype), Port("state", letters["state"], jnp.dtype(self.state[0]))

        def shard(plan: sharding.Plan, arrays: Arrays) -> tuple[Array, Array]:
            return self._on_shard(arrays, plan["t"], reverse)

        return sharding.manually(shard, Signature(operands, results, self.split + "t"), arrays)

    def with_states(self, sequences: Sequences, further: Mapping[str, tuple[Array, str]]) -> Arrays:
        """Returns "y" and every state by name. `further` has more states, each with the letters of one sequence's.

        One whose letters start with b has a row for each row of the batch, even beside a pool.
        """
        x, state = self.operands["x"][0], sequences.state
        assert x is not None
        pooled, packed = sequences.read is not None, sequences.offsets is not None
        rows = "m" if pooled else "bs" if packed else "b"
        states = {"state": (state, self.state[1]), **further}

        def by_row(value: Array | None) -> Array | None:
            return None if value is None else value[None] if packed else value[:, None]

        letters = {name: own if own.startswith("b") else rows + own for name, (_, own) in states.items()}
        options = {
            **{name: (by_row(s) if rows == "bs" else s, letters[name]) for name, (s, _) in states.items()},
            "lengths": (sequences.lengths, "b"),
            "segment_ids": (sequences.segment_ids, "bt"),
            "offsets": (by_row(sequences.offsets), "bo"),
            "reset": (by_row(sequences.reset), "bs"),
            "read": (by_row(sequences.read), "bs"),
            "write": (by_row(sequences.write), "bs"),
            "write_each": (sequences.write_each, "bt"),
        }
        finals = {name: (self.state[0] if s is None else s.dtype, letters[name]) for name, (s, _) in states.items()}
        too_many = max(x.shape[0] * x.shape[1], sequences.count) >= _MAX_TOKENS
        chunks = {"c": max(0, chunks_per_row(x.shape[1], by_row(sequences.offsets), self.chunk))} if self.chunk else {}
        results = run(
            self.op,
            {**self.operands, **options},
            {"y": (x.dtype if self.y_dtype is None else self.y_dtype, self.y), **finals},
            split=self.split.replace("b", "") if pooled else self.split,
            implementation=self.implementation,
            attributes={**(self.attributes or {}), "reverse": sequences.reverse},
            sizes={**(self.sizes or {}), **chunks, "s": sequences.count if packed else 1},
            residuals=self.residuals,
            obstacle=self.obstacle or ("x has 2**30 tokens or more" if too_many else None),
            no_gradient=_POOL_GRADIENT if pooled else None,
        )
        return results | {name: results[name][0] for name in states if rows == "bs"}


_POOL_GRADIENT = "a call with slots cannot be differentiated. Index the pool instead: state=pool[slots]."
