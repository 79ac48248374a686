"""Describes a recurrent op to the tests in tests/recurrent, which all such ops must pass."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tests.support.accuracy import LIMITS, SUMS, assert_matches, normal


@dataclass(frozen=True)
class Subject:
    op: Callable
    reference: Callable
    tokens: Callable  # (rng, b, t, dtype) -> the operands that start with the axes (b, t), x first
    weights: Callable  # rng -> the other operands
    options: dict  # static
    state_shape: tuple  # of one sequence
    state_dtype: str | None = "float32"  # None: as x
    limits: dict = field(default_factory=LIMITS.copy, compare=False)
    sums: tuple = SUMS  # the operands whose gradients take the last of the limits
    gpu_only: tuple = ()  # the tests in tests/recurrent that are left to the GPU suite, to keep CI short

    def operands(self, b, t, dtype="float32", *, states=None, real=None, seed=0):
        """Random operands, with a state of `states` rows if that is given, and NaN wherever `real` is false."""
        rng = np.random.default_rng(seed)
        tokens = self.tokens(rng, b, t, dtype)
        if real is not None:
            for x in tokens.values():
                x[~np.asarray(real)] = np.nan
        operands = tokens | self.weights(rng)
        if states is not None:
            operands["state"] = normal(rng, (states, *self.state_shape), self.state_dtype or dtype)
        return operands

    @property
    def token_names(self):
        return list(self.tokens(np.random.default_rng(0), 1, 1, "float32"))

    def __call__(self, operands, **options):
        return self.op(**operands, **self.options, **options)

    def check(self, operands, **options):
        options |= {"limits": self.limits, "sums": self.sums}
        return assert_matches(self.op, self.reference, operands, **self.options, **options)


def subjects():
    """The SUBJECT of every tests/<op>/subject.py, by op."""
    folders = sorted(path.parent.name for path in Path(__file__).parents[1].glob("*/subject.py"))
    return {name: importlib.import_module(f"tests.{name}.subject").SUBJECT for name in folders}
