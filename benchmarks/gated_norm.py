"""The gated RMS norm of Mamba-2 and Gated DeltaNet. Shapes are (b, t, d, groups)."""

import functools

import jax.numpy as jnp
from jax import Array

from benchmarks.harness import Row, case_name, implementations, normal, with_training
from jax_ssm._ops.gated_norm.api import gated_norm


def norm_rows(b: int, t: int, d: int, groups: int) -> list[Row]:
    def operands() -> dict[str, Array]:
        return {"x": normal(b, t, d), "z": normal(b, t, d), "scale": normal(d, dtype=jnp.float32)}

    calls = implementations(functools.partial(gated_norm, num_groups=groups))
    return with_training(Row(case_name("gated_norm", (b, t, d, groups)), operands, calls))


def rows() -> list[Row]:
    return [*norm_rows(8, 4096, 5120, 1), *norm_rows(8, 4096, 5120, 8), *norm_rows(8, 4096 * 32, 128, 1)]
