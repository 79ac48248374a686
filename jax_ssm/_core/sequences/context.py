"""Context parallelism: runs a linear recurrence on shards of time, all at once.

A shard's tokens take a state `S` to `fade(effect, S) + added`. Each shard finds `added` by a pass from zero whose `y`
is unused. A prefix scan over the shards (Hillis and Steele, 1986) then gives each the state that it starts from, and a
second pass gives `y`. Gradients mirror this: a pass for the start's alone, the scan backwards, and a full pass.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jax_ssm._core import sharding
from jax_ssm._core.call import Arrays
from jax_ssm._core.sequences.order import places
from jax_ssm._core.sequences.xla import select

AxisName = Hashable
Local = Callable[[Arrays], tuple[Array, Array]]  # operands, with "state", "lengths" or "segment_ids" -> (y, state)


class Memory(NamedTuple):
    """How a run of tokens changes the state that it starts from.

    Attributes:
      effect: (the op, its operands, the mask (b, t) of real tokens) -> what the run does to each row's state, such as
        a sum of log-decays or a matrix.
      fade: (effect, state) -> what is left of the state. Linear in the state.
      join: (the effect of a run, that of the next run) -> the effect of both.
    """

    effect: Callable[[Local, Arrays, Array], Array]
    fade: Callable[[Array, Array], Array]
    join: Callable[[Array, Array], Array] = jnp.add


class _Ring(NamedTuple):
    """The shards, in the order in which the recurrence visits them."""

    axis: AxisName
    reverse: bool

    @property
    def size(self) -> int:
        return lax.axis_size(self.axis)

    @property
    def rank(self) -> Array:
        index = lax.axis_index(self.axis)
        return self.size - 1 - index if self.reverse else index

    def receive(self, x: Any, distance: int) -> Any:
        """The `x` of the shard that many ranks earlier. The first shards get the last ones'."""
        axes, shards = self.axis, np.arange(self.size)
        if isinstance(self.axis, tuple) and len(self.axis) > 1:  # ppermute counts several axes in the mesh's order
            axes = tuple(sorted(self.axis, key=jax.sharding.get_abstract_mesh().axis_names.index))
            shards = shards.reshape([lax.axis_size(a) for a in axes]).transpose([*map(axes.index, self.axis)]).ravel()
        sources = np.roll(shards, -distance if self.reverse else distance)
        return lax.ppermute(x, axes, list(zip(sources.tolist(), shards.tolist(), strict=True)))


def split_scan(local: Local, memory: Memory, operands: Arrays, axis: AxisName, reverse: bool) -> tuple[Array, Array]:
    """Returns this shard's `y` and the whole rows' final state. "state" and "lengths" are the whole rows' too."""
    ring = _Ring(axis, reverse)
    if "lengths" in operands:
        before = lax.axis_index(axis) * operands["x"].shape[1]
        operands = operands | {"lengths": jnp.maximum(operands["lengths"], 0) - before}

    def start_of(operands: Arrays) -> tuple[Array, Callable[[Array | None, Array], Array]]:
        hand_over = _hand_over(ring, local, memory, operands)
        _, added = local({name: x for name, x in operands.items() if name != "state"})
        return hand_over(operands.get("state"), added), hand_over

    @jax.custom_jvp
    def scan(operands: Arrays) -> tuple[Array, Array]:
        return local(operands | {"state": start_of(operands)[0]})

    def scan_jvp(primals: tuple[Arrays], tangents: tuple[Arrays]) -> Any:
        # Differentiating both passes would cost two full backward passes. This transposes to one, and a cheap one.
        (operands,), moving = primals, {name: t for name, t in tangents[0].items() if not isinstance(t, SymbolicZero)}
        d_initial = moving.pop("state", None)
        start, hand_over = start_of(operands)
        point = {name: operands[name] for name in moving}
        results, linear = jax.linearize(lambda xs, state: local(operands | xs | {"state": state}), point, start)
        own = linear(moving, jnp.zeros_like(start)) if moving else None
        d_start = hand_over(d_initial, own[1] if own else jnp.zeros_like(start))
        inherited = linear(jax.tree.map(jnp.zeros_like, moving), d_start)
        return results, jax.tree.map(jnp.add, own, inherited) if own else inherited

    scan.defjvp(scan_jvp, symbolic_zeros=True)
    y, state = scan(operands)
    return y, lax.psum(jnp.where(ring.rank == ring.size - 1, state, 0), axis)


def _hand_over(ring: _Ring, local: Local, memory: Memory, operands: Arrays) -> Callable[[Array | None, Array], Array]:
    """Returns the linear function from the rows' initial state and each shard's `added` to the state it starts from."""
    b, t = operands["x"].shape[:2]
    real, restarts, clears = jnp.ones((b, t), bool), jnp.zeros(b, bool), jnp.zeros(b, bool)
    if "lengths" in operands:
        real = places(t) < operands["lengths"][:, None]
    if "segment_ids" in operands:
        real = operands["segment_ids"] >= 0
        restarts, clears = _borders(ring, operands["segment_ids"])

    # Place i stands for shard i - 1, and place 0 for the initial state. Each round doubles the run that a place covers.
    first = ring.rank == 0
    effect, clears = ring.receive((memory.effect(local, operands, real), clears), 1)
    clears |= first
    rounds = []
    for distance in (2**i for i in range((ring.size - 1).bit_length())):
        effect = select(~clears, effect, 0)
        rounds.append((distance, effect, ~clears))
        earlier = ring.receive((effect, clears), distance)
        effect, clears = memory.join(earlier[0], effect), clears | earlier[1]

    def hand_over(initial: Array | None, added: Array) -> Array:
        kind = jax.typeof(added)
        state = jnp.where(first, 0 if initial is None else sharding.like(initial, kind), ring.receive(added, 1))
        for distance, effect, keeps in rounds:
            state += memory.fade(effect, select(keeps, ring.receive(state, distance), 0)).astype(state.dtype)
        return select(~restarts, state, 0)

    return hand_over


def _borders(ring: _Ring, ids: Array) -> tuple[Array, Array]:
    """For each row, whether this shard's first real token starts a new segment, and whether any of its tokens does."""
    t, real = ids.shape[1], ids >= 0
    visit = places(t)[:, ::-1] if ring.reverse else places(t)
    opening = _id_at(ids, visit, jnp.where(real, visit, t).min(axis=1, initial=t))
    closing = _id_at(ids, visit, jnp.where(real, visit, -1).max(axis=1, initial=-1))

    all_closing, ranks = lax.all_gather(closing, ring.axis, axis=1), places(ring.size)
    ranks = ranks[:, ::-1] if ring.reverse else ranks
    previous = _id_at(all_closing, ranks, jnp.where((all_closing >= 0) & (ranks < ring.rank), ranks, -1).max(axis=1))
    restarts = (opening >= 0) & (previous >= 0) & (opening != previous)
    return restarts, restarts | (real & (ids != opening[:, None])).any(axis=1)


def _id_at(ids: Array, among: Array, place: Array) -> Array:
    """Each row's id at its `place`, or -1 if that is not in `among`."""
    return jnp.where(among == place[:, None], ids, -1).max(axis=1, initial=-1)
