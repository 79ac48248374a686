"""Compiles a row and times it."""

import functools
import statistics
import timeit
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.stages import Compiled

from benchmarks.harness.data import normal
from benchmarks.harness.kernel_times import kernel_times
from benchmarks.harness.row import Inputs, Row

_MOST_TURNS = 50  # for measuring wall time


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def compile_row(row: Row, implementation: str, shapes: Inputs | None = None) -> Compiled:
    """Needs no memory for the inputs, so many rows can be compiled at once."""
    jitted = jax.jit(lambda inputs, donated: row.calls[implementation](**inputs, **donated), donate_argnums=1)
    return jitted.lower(*_split(row, shapes or jax.eval_shape(row.inputs))).compile()


class Runner:
    """A compiled row with its inputs."""

    def __init__(self, row: Row, compiled: Compiled) -> None:
        self.compiled = compiled
        self.inputs, self.donated = jax.block_until_ready(_split(row, row.inputs()))

    def __call__(self, times: int = 1) -> None:
        """Queues the call `times` times, and waits."""
        for _ in range(times):
            results = self.compiled(self.inputs, self.donated)
            if self.donated:
                self.donated = {"state": results[1]}
        jax.block_until_ready(results)


def measure(row: Row, compiled: Compiled, repeats: int) -> dict[str, Any]:
    """The row's figures.

    "us" is the median, over calls that each follow a flush of L2, of the sum of the kernels' times. "wall_us" is the
    mean of calls that run back to back. CUPTI's kernel records leave out plain memory copies, which show as a gap
    between the two. Without a GPU there is only wall time.
    """
    run = Runner(row, compiled)
    run(2)
    # It takes many turns to hide the first one's launch, but the longest rows would take minutes over `repeats`.
    seconds, fewest = (2, 4) if row.wall else (0.15, 1)
    turns = max(fewest, min(int(seconds / _wall_seconds(run, 1)), _MOST_TURNS))
    wall = 1e6 * _wall_seconds(run, turns) / row.steps

    kernels = _median_call(run, min(repeats, 2 * turns + 1)) if on_gpu() else {}
    kernels = {name: us / row.steps for name, us in kernels.items()}
    memory: Any = compiled.memory_analysis()
    return {
        "us": round(wall if row.wall or not on_gpu() else sum(kernels.values()), 2),
        "wall_us": round(wall, 2),
        "scratch_mib": round(memory.temp_size_in_bytes / 2**20, 1),
        "kernels": {name: round(us, 2) for name, us in kernels.items()},
    }


def _wall_seconds(run: Runner, turns: int) -> float:
    """`timeit` keeps Python's garbage collector from pausing the calls."""
    return timeit.timeit(lambda: run(turns), number=1) / turns


def _median_call(run: Runner, repeats: int) -> dict[str, float]:
    calls = []
    for _ in range(repeats):
        _flush_l2()
        calls.append(kernel_times(run))
    median = statistics.median_low(sum(call.values()) for call in calls)
    if not median:
        raise RuntimeError("CUPTI saw no kernel")
    return next(call for call in calls if sum(call.values()) == median)


def _flush_l2() -> None:
    """By reading, so that the call finds no dirty lines to write back."""
    jnp.sum(_larger_than_l2()).block_until_ready()


@functools.cache
def _larger_than_l2() -> Array:
    return normal(64 << 20, dtype=jnp.float32)


def _split(row: Row, inputs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    kept = dict(inputs)
    donated = {"state": kept.pop("state")} if row.stateful else {}
    return kept, donated
