"""Compiles the programs and calls them. No method waits for a step to finish."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Sharding

from jax_ssm._ops.sample.settings import WORDS
from jax_ssm.serving import _inputs, _programs
from jax_ssm.serving._programs import Carry
from jax_ssm.serving._sizes import Shape, Sizes, pages_for
from jax_ssm.serving._weights import Layout, Weights

SCORED_AT_ONCE = 256  # the tokens of prompts whose logits are held together


class Runner:
    """Call it under `weights.under_mesh()`."""

    def __init__(self, weights: Weights, sizes: Sizes) -> None:
        self.weights, self.sizes = weights, sizes
        self._carry: Carry | None = None
        self._score = _jit_score(weights.layout)
        self._programs: dict[Shape, Any] = {}

    @property
    def carry(self) -> Carry:
        if self._carry is None:
            self._carry = allocator(self.weights.layout, self.sizes)(self.weights.leaves)
        return self._carry

    def release(self) -> None:
        """Frees the pool, once the calls in flight have finished with it."""
        carry, self._carry = self._carry, None
        for x in jax.tree.leaves(carry):
            if not x.is_deleted():
                x.block_until_ready().delete()

    def run(self, shape: Shape, packed: np.ndarray) -> tuple[Array, Array | None]:
        """The report, which is on its way to the host, and the hidden features of a step with prompts."""
        self._carry, results = self._step(shape)(self.weights.leaves, self.carry, packed)
        report, hidden = results if shape.prompts else (results, None)
        report.copy_to_host_async()
        return report, hidden

    def score(self, hidden: Array | None, rows: np.ndarray) -> list[Array]:
        """Reports for the rows of `score_tokens`, in blocks. The last block is padded."""
        size = min(SCORED_AT_ONCE, self.sizes.step_tokens)
        blocks = np.pad(rows, [(0, -len(rows) % size), (0, 0)]).reshape(-1, size, rows.shape[1])
        reports = [self._score(self.weights.leaves, hidden, block) for block in blocks]
        for report in reports:
            report.copy_to_host_async()
        return reports

    def set_pages(self, seat: int, pages: list[int]) -> None:
        row = np.full(1 + pages_for(self.sizes.max_length), -1, np.int32)
        row[: 1 + len(pages)] = [seat, *pages]
        self._carry = self.carry._replace(table=_row_putter(self.weights.layout.home)(self.carry.table, row))

    def set_counts(self, seat: int, counts: np.ndarray) -> None:
        row = np.concatenate([[seat], counts], dtype=np.int32)
        self._carry = self.carry._replace(counts=_row_putter(self.weights.layout.home)(self.carry.counts, row))

    def warm_up(self) -> None:
        """Compiles the steps in parallel, and runs every program once, which loads its kernels. It clears the pool."""

        def compile(lowered: Any) -> Any:
            with self.weights.under_mesh():
                return lowered.compile()

        steps = {shape: self._step(shape) for shape in reversed(self.sizes.shapes)}
        carry = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), self.carry)
        self.release()  # XLA needs memory to try its matrix products out
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            jobs = {
                shape: threads.submit(compile, step.lower(self.weights.leaves, carry, _inputs.idle(shape)))
                for shape, step in steps.items()
                if not isinstance(step, jax.stages.Compiled)
            }
        self._programs |= {shape: job.result() for shape, job in jobs.items()}
        for shape in self.sizes.shapes:
            if (hidden := self.run(shape, _inputs.idle(shape))[1]) is not None:
                jax.block_until_ready(self.score(hidden, np.zeros((1, 2 + WORDS), np.int32)))
        if self.carry.table is not None:
            self.set_pages(-1, [])
        if self.carry.counts is not None:
            self.set_counts(-1, np.zeros(self.carry.counts.shape[1], np.int32))
        jax.block_until_ready(self.carry)

    def _step(self, shape: Shape) -> Any:
        if shape not in self._programs:
            sizes, (shardings, tree) = self.sizes, jax.tree.flatten(jax.tree.map(lambda x: x.sharding, self.carry))
            alone = sizes.seats == 1 and not sizes.prefix_cache
            function: Any = _programs.extend if shape.prompts else _programs.decode
            options = ("shape", shape), ("step_tokens", sizes.step_tokens) if shape.prompts else ("alone", alone)
            self._programs[shape] = _jit_step(function, options, self.weights.layout, tree, tuple(shardings))
        return self._programs[shape]


# These are cached so that engines of the same sizes share their programs. They state every sharding, so that a program
# is not compiled again for an array that is merely described in another way.


@functools.lru_cache(maxsize=128)
def _jit_step(function: Callable[..., Any], options: Any, layout: Layout, tree: Any, pool: Any) -> Any:
    carry, home = jax.tree.unflatten(tree, pool), layout.home
    step = _on_leaves(function, layout.structure, **dict(options))
    return jax.jit(
        step, in_shardings=(list(layout.shardings), carry, home), out_shardings=(carry, home), donate_argnums=1
    )


@functools.lru_cache(maxsize=32)
def _jit_score(layout: Layout) -> Any:
    score, home = _on_leaves(_programs.score_tokens, layout.structure), layout.home
    return jax.jit(score, in_shardings=(list(layout.shardings), home, home), out_shardings=home)


@functools.lru_cache(maxsize=64)
def allocator(layout: Layout, sizes: Sizes) -> Any:
    """The jitted function from the weights' leaves to a fresh `Carry`."""
    home = layout.home
    pool = home if len(home.device_set) == 1 else None  # on a mesh, the layers lay it out
    allocate = _on_leaves(_programs.allocate, layout.structure, sizes=sizes)
    return jax.jit(allocate, in_shardings=(list(layout.shardings),), out_shardings=Carry(pool, home, home, home))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=8)
def _row_putter(home: Sharding) -> Any:
    return jax.jit(_programs.put_row, in_shardings=home, out_shardings=home, donate_argnums=0)


def _on_leaves(function: Callable[..., Any], structure: Any, **static: Any) -> Callable[..., Any]:
    def call(leaves: list[Array], *arguments: Any) -> Any:
        model = jax.tree.unflatten(structure, leaves)
        model.eval()  # turns off an adapter's dropout, in this copy alone
        return function(model, *arguments, **static)

    call.__name__ = function.__name__  # for profiles
    return call
