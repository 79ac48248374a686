"""The card's measured bandwidth and matrix rate, and the floors that they put under a row."""

import dataclasses

import jax.numpy as jnp

from benchmarks.harness.data import normal
from benchmarks.harness.row import Row
from benchmarks.harness.timing import compile_row, measure, on_gpu


@dataclasses.dataclass(frozen=True)
class Ceilings:
    terabytes_per_second: float  # read and written
    teraflops: float  # bfloat16

    @classmethod
    def measure(cls) -> "Ceilings":
        elements, n = (1 << 30, 8192) if on_gpu() else (1 << 20, 256)
        # A negation stands for the copy, since a plain one is no kernel.
        copy = Row("copy", lambda: {"x": normal(elements)}, {"xla": lambda x: -x})
        product = Row("product", lambda: {"a": normal(n, n), "b": normal(n, n)}, {"xla": lambda a, b: jnp.dot(a, b)})
        copy_us, product_us = (measure(row, compile_row(row, "xla"), 5)["us"] for row in (copy, product))
        return cls(copy.fewest_bytes("xla") / copy_us / 1e6, 2 * n**3 / product_us / 1e6)

    def floor_us(self, moved_bytes: int, operations: int) -> float:
        return max(moved_bytes / self.terabytes_per_second, operations / self.teraflops) / 1e6
