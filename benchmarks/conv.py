"""The causal convolution, of width 4 with a bias and SiLU. Shapes are (b, t, d)."""

from typing import Any

from jax import Array

import jax_ssm
from benchmarks.harness import Row, case_name, implementations, normal, packed_segment_ids, with_training

WIDTH = 4


def operands(b: int, t: int, d: int) -> dict[str, Array]:
    return {"x": normal(b, t, d), "weight": normal(WIDTH, d), "bias": normal(d)}


def convolve(**inputs: Any) -> tuple[Array, Array]:
    return jax_ssm.causal_conv1d(**inputs, activation="silu")


def sequence_rows(b: int, t: int, d: int) -> list[Row]:
    calls = implementations(lambda **inputs: convolve(**inputs)[0])
    return with_training(Row(case_name("conv", (b, t, d)), lambda: operands(b, t, d), calls))


def packed_rows(b: int, t: int, d: int) -> list[Row]:
    def inputs() -> dict[str, Array]:
        return operands(b, t, d) | {"segment_ids": packed_segment_ids(b, t, 500)}

    calls = implementations(lambda **inputs: convolve(**inputs)[0], "cuda")
    return with_training(Row(case_name("conv", (b, t, d), "packed"), inputs, calls))


def step_row(b: int, d: int) -> Row:
    return Row(
        f"{case_name('conv', (b, 1, d))}/step",
        lambda: operands(b, 1, d) | {"state": normal(b, WIDTH - 1, d)},
        implementations(convolve),
        stateful=True,
    )


def rows() -> list[Row]:
    return [
        *sequence_rows(8, 4096, 5376),
        *packed_rows(8, 4096, 5376),
        *sequence_rows(1, 2048, 5376),
        *sequence_rows(8, 4096, 128),
        step_row(1, 5376),
        step_row(256, 5376),
    ]
