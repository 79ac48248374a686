"""The Mamba-2 scan, with `D`, a bias and softplus. Shapes are (b, t, h, p, g, n)."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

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

Shape = tuple[int, int, int, int, int, int]

MAMBA2_2_7B: Shape = (8, 4096, 80, 64, 1, 128)


def operands(b: int, t: int, h: int, p: int, g: int, n: int) -> dict[str, Array]:
    return {
        "x": normal(b, t, h, p),
        "dt": normal(b, t, h),
        "A": rates(h),
        "B": normal(b, t, g, n),
        "C": normal(b, t, g, n),
        "D": normal(h, dtype=jnp.float32),
        "dt_bias": normal(h, dtype=jnp.float32) - 4,
    }


def sequence_rows(
    shape: Shape, *label: str, extra: Callable[[], dict[str, Array]] = dict, only_cuda: bool = True, **options: Any
) -> list[Row]:
    """Forward and training, with the `extra` operands and the static `options`."""
    b, t, h, p, _, n = shape

    def scan(**inputs: Any) -> Array:
        return jax_ssm.ssd(**inputs, **options, dt_softplus=True)[0]

    calls = implementations(scan, "cuda") if only_cuda else implementations(scan)
    operations = 4 * b * t * h * p * n  # a product into the state, and one out of it
    return with_training(Row(case_name("ssd", shape, *label), lambda: operands(*shape) | extra(), calls, operations))


def step_row(shape: Shape, state_dtype: DTypeLike) -> Row:
    b, _, h, p, _, n = shape
    return Row(
        f"{case_name('ssd', shape, jnp.dtype(state_dtype).name)}/step",
        lambda: operands(*shape) | {"state": normal(b, h, p, n, dtype=state_dtype)},
        implementations(functools.partial(jax_ssm.ssd, dt_softplus=True)),
        stateful=True,
    )


def neighbours() -> list[Row]:
    """What users run beside the main shapes. None should cost much more for each byte."""
    b, t, h, p, g, n = MAMBA2_2_7B
    return [
        *sequence_rows((b, t, 64, 80, g, n)),
        *sequence_rows((b, t, 40, 128, g, n)),
        *sequence_rows((b, t, h, p, g, 64)),
        *sequence_rows((b, t, h, p, g, 256)),
        *sequence_rows((b, t + 1, h, p, g, n)),
        *sequence_rows((1, 327680, 24, p, g, n)),
        *sequence_rows(MAMBA2_2_7B, "segment_ids", extra=lambda: {"segment_ids": packed_segment_ids(b, t, 500)}),
        *sequence_rows((1, b * t, h, p, g, n), "offsets", extra=lambda: {"offsets": packed_offsets(b * t, 500)}),
        *sequence_rows(MAMBA2_2_7B, "state", extra=lambda: {"state": normal(b, h, p, n, dtype=jnp.float32)}),
        *sequence_rows(MAMBA2_2_7B, "reverse", reverse=True),
    ]


def rows() -> list[Row]:
    shapes = [MAMBA2_2_7B, (4, 8192, 128, 64, 8, 128), (1, 32768, 24, 64, 1, 128)]
    return [
        *(row for shape in shapes for row in sequence_rows(shape, only_cuda=False)),
        *(step_row((b, 1, 80, 64, 1, 128), dtype) for b in (1, 32, 256) for dtype in (jnp.float32, jnp.bfloat16)),
        *neighbours(),
    ]
