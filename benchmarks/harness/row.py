"""A row of the benchmark: one piece of work, and the ways to do it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness.data import normal

Inputs = dict[str, Any]
Call = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Row:
    """One piece of work.

    Attributes:
      name: As in `ssd/8,4096,80,64,1,128/forward`: the family, the case and the pass.
      inputs: Makes the arrays (or pytrees) by name. It is also traced, to learn their shapes.
      calls: By implementation, a function that takes the inputs as keywords.
      operations: The fewest floating-point operations that matrix units could do the work in.
      bytes: The fewest that must move. By default each input is read once and each result written once.
      stateful: Each call returns `(out, state)`. The input "state" is donated, and replaced by that result.
      wall: Whether the row's figure is wall time, with the gaps between kernels, and not the kernels' sum.
      tokens: How many a call reads, for a row that is also reported in tokens per second.
      steps: How often a call does the work. All figures are for doing it once.
      unread_bytes: The part of the inputs that the work has no need to read, and of the results to write.
      profiled: Whether to record its kernels' time by kind, and the time to compile it while nothing else compiles.
    """

    name: str
    inputs: Callable[[], Inputs]
    calls: Mapping[str, Call]
    operations: int = 0
    bytes: int | None = None
    stateful: bool = False
    wall: bool = False
    tokens: int = 0
    steps: int = 1
    unread_bytes: int = 0
    profiled: bool = False

    def fewest_bytes(self, implementation: str) -> int:
        if self.bytes is not None:
            return self.bytes
        inputs = jax.eval_shape(self.inputs)
        return _size_of((inputs, jax.eval_shape(self.calls[implementation], **inputs))) - self.unread_bytes


def case_name(family: str, shape: tuple[int | str, ...], *options: str) -> str:
    """A row's name without its pass."""
    return f"{family}/{','.join([*map(str, shape), *options])}"


def implementations(call: Call, *names: str) -> dict[str, Call]:
    """`call` with each value of its keyword `implementation`: by default "cuda" and "xla"."""
    return {name: functools.partial(call, implementation=name) for name in names or ("cuda", "xla")}


def with_training(row: Row) -> list[Row]:
    """`row` as NAME/forward, and as NAME/training with the gradients of all its floating inputs.

    Training reads each input twice and writes its gradient, and writes each result and reads its cotangent. It does
    three times the operations.
    """

    def inputs() -> Inputs:
        forward = row.inputs()
        results = jax.eval_shape(next(iter(row.calls.values())), **forward)
        return {"forward": forward, "cotangent": jax.tree.map(lambda y: normal(*y.shape, dtype=y.dtype), results)}

    calls = {name: functools.partial(_forward_and_backward, call) for name, call in row.calls.items()}
    return [
        dataclasses.replace(row, name=f"{row.name}/forward"),
        _TrainingRow(f"{row.name}/training", inputs, calls, 3 * row.operations, wall=row.wall),
    ]


class _TrainingRow(Row):
    def fewest_bytes(self, implementation: str) -> int:
        return super().fewest_bytes(implementation) + _size_of(jax.eval_shape(self.inputs)["forward"])


def _forward_and_backward(call: Call, forward: Inputs, cotangent: Any) -> tuple[Any, Any]:
    def is_floating(tree: Any) -> bool:
        return all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(tree))

    floating = {name: x for name, x in forward.items() if is_floating(x)}
    results, pull_back = jax.vjp(lambda changing: call(**forward | changing), floating)
    return results, pull_back(cotangent)


def _size_of(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
