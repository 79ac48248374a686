"""The gated delta rule, with normalised queries and keys. Shapes are (b, t, g, h, n, p)."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr

import jax_ssm
from benchmarks.harness import Row, case_name, implementations, normal, packed_segment_ids, with_training

Shape = tuple[int, int, int, int, int, int]

QWEN3_5_9B: Shape = (8, 4096, 16, 32, 128, 128)


def operands(b: int, t: int, g: int, h: int, n: int, p: int) -> dict[str, Array]:
    def uniform() -> Array:
        return ndtr(normal(b, t, h, dtype=jnp.float32))

    return {
        "q": normal(b, t, g, n),
        "k": normal(b, t, g, n),
        "v": normal(b, t, h, p),
        "log_decay": -0.1 * uniform(),
        "beta": uniform().astype(jnp.bfloat16),
    }


def sequence_rows(shape: Shape, *, packed: bool = False, only_cuda: bool = True) -> list[Row]:
    """Forward and training. Packed rows hold documents of 700 tokens on average."""
    b, t, _, h, n, p = shape

    def inputs() -> dict[str, Array]:
        return operands(*shape) | ({"segment_ids": packed_segment_ids(b, t, 700)} if packed else {})

    def rule(**inputs: Any) -> Array:
        return jax_ssm.gated_delta_rule(**inputs, normalize=True)[0]

    calls = implementations(rule, "cuda") if only_cuda else implementations(rule)
    operations = 6 * b * t * h * p * n  # a product into the state, and two out of it
    return with_training(Row(case_name("delta", shape, *["packed"] * packed), inputs, calls, operations))


def step_row(shape: Shape) -> Row:
    b, _, _, h, n, p = shape
    return Row(
        f"{case_name('delta', shape)}/step",
        lambda: operands(*shape) | {"state": normal(b, h, p, n, dtype=jnp.float32)},
        implementations(functools.partial(jax_ssm.gated_delta_rule, normalize=True)),
        stateful=True,
    )


def rows() -> list[Row]:
    b, t, g, h, n, p = QWEN3_5_9B
    shapes = [QWEN3_5_9B, (1, 32768, g, h, n, p), (2, 8192, g, 48, n, p), (4, 2048, g, 16, n, p)]
    return [
        *(row for shape in shapes for row in sequence_rows(shape, only_cuda=False)),
        *sequence_rows(QWEN3_5_9B, packed=True),
        *sequence_rows((b, t, g, h, 96, 192)),
        *(step_row((batch, 1, g, h, n, p)) for batch in (1, 256)),
    ]
