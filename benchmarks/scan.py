"""The Mamba-1 scan, with `D`, `z`, a bias and softplus. Shapes are (b, t, d, n)."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

import jax_ssm
from benchmarks.harness import (
    Row,
    case_name,
    implementations,
    normal,
    packed_offsets,
    packed_segment_ids,
    rates,
    with_training,
)

Shape = tuple[int, int, int, int]

MAMBA_2_8B: Shape = (8, 4096, 5120, 16)


def operands(b: int, t: int, d: int, n: int) -> dict[str, Array]:
    return {
        "x": normal(b, t, d),
        "dt": normal(b, t, d),
        "A": rates(d, n),
        "B": normal(b, t, n),
        "C": normal(b, t, n),
        "D": normal(d, dtype=jnp.float32),
        "z": normal(b, t, d),
        "dt_bias": normal(d, dtype=jnp.float32) - 4,
    }


def sequence_rows(
    shape: Shape, *label: str, extra: Callable[[], dict[str, Array]] = dict, only_cuda: bool = True, **options: Any
) -> list[Row]:
    """Forward and training, with the `extra` operands and the static `options`."""

    def scan(**inputs: Any) -> Array:
        return jax_ssm.selective_scan(**inputs, **options, dt_softplus=True)[0]

    calls = implementations(scan, "cuda") if only_cuda else implementations(scan)
    return with_training(Row(case_name("scan", shape, *label), lambda: operands(*shape) | extra(), calls))


def step_row(shape: Shape) -> Row:
    b, _, d, n = shape
    return Row(
        f"{case_name('scan', shape, 'float32')}/step",
        lambda: operands(*shape) | {"state": normal(b, d, n, dtype=jnp.float32)},
        implementations(functools.partial(jax_ssm.selective_scan, dt_softplus=True)),
        stateful=True,
    )


def neighbours() -> list[Row]:
    """What users run beside the main shapes. None should cost much more for each element of state."""
    b, t, d, n = MAMBA_2_8B
    return [
        *sequence_rows((b, t // 4, d, 64)),
        *sequence_rows((2, t, d, n)),
        *sequence_rows((1, 327680, 1536, n)),
        *sequence_rows(MAMBA_2_8B, "segment_ids", extra=lambda: {"segment_ids": packed_segment_ids(b, t, 500)}),
        *sequence_rows((1, b * t, d, n), "offsets", extra=lambda: {"offsets": packed_offsets(b * t, 500)}),
        *sequence_rows(MAMBA_2_8B, "reverse", reverse=True),
        *sequence_rows(MAMBA_2_8B, "constant", extra=lambda: {"B": normal(d, n), "C": normal(d, n)}),
    ]


def rows() -> list[Row]:
    shapes = [MAMBA_2_8B, (1, 32768, 1536, 16), (128, 197, 768, 16)]
    return [
        *(row for shape in shapes for row in sequence_rows(shape, only_cuda=False)),
        *(step_row((b, 1, 5120, 16)) for b in (1, 256)),
        *neighbours(),
    ]
