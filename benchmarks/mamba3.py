"""What Mamba-3 does between its projections, at the sizes of the training job. Shapes are (b, t, h, rank, p, n)."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from benchmarks.harness import Row, case_name, implementations, normal, with_training
from jax_ssm._ops.mamba3_step.api import mamba3_step
from jax_ssm._ops.mamba3_step.formulas import Tokens, Weights
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._mamba3_chunked import chunked
from jax_ssm.nn._projection import Settings

Shape = tuple[int, int, int, int, int, int]

_RULE: dict[str, Any] = {"min_rate": 1e-4, "epsilon": 1e-5}


def operands(b: int, t: int, h: int, r: int, p: int, n: int) -> dict[str, Any]:
    tokens = (h, p), (h, p), (r, 1, n), (r, 1, n), (h,), (h,), (h,), (n // 4,)
    shapes = [(h,), (h,), (n,), (n,)] + [(h, r, n)] * 2 + [(h, r, p)] * (3 if r > 1 else 0)
    dt_bias, *weights = (normal(*shape, dtype=jnp.float32) for shape in shapes)
    return {"tokens": Tokens(*(normal(b, t, *shape) for shape in tokens)), "weights": Weights(dt_bias - 4, *weights)}


def sequence_rows(shape: Shape, *names: str) -> list[Row]:
    def mix(tokens: Tokens, weights: Weights, implementation: Any) -> Array:
        return chunked(tokens, weights, None, Batch(), Settings(implementation=implementation), **_RULE)[0]

    b, t, h, r, p, n = shape
    operations = 4 * b * t * h * r * p * n  # a product into the state, and one out of it
    return with_training(
        Row(case_name("mamba3", shape), lambda: operands(*shape), implementations(mix, *names), operations)
    )


def step_row(shape: Shape) -> Row:
    b, _, h, r, p, n = shape

    def inputs() -> dict[str, Any]:
        return operands(*shape) | {"state": (normal(b, 1, h, p + r * n), normal(b, h, p, n, dtype=jnp.float32))}

    def step(state: tuple[Array, Array], **arguments: Any) -> tuple[Array, tuple[Array, Array]]:
        y, conv, ssm = mamba3_step(**arguments, **_RULE, conv_state=state[0], ssm_state=state[1])
        return y, (conv, ssm)

    return Row(f"{case_name('mamba3', shape)}/step", inputs, implementations(step), stateful=True)


def rows() -> list[Row]:
    return [
        *sequence_rows((8, 2048, 64, 1, 64, 128)),
        *sequence_rows((8, 2048, 64, 4, 64, 128), "cuda"),
        *sequence_rows((1, 16384, 64, 1, 64, 128), "cuda"),
        *(step_row((b, 1, 64, r, 64, 128)) for b in (1, 256) for r in (1, 4)),
    ]
