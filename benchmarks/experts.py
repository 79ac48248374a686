"""A whole `nn.Experts` in bfloat16. Shapes are (tokens, in_features, num_experts, top_k, hidden_features).

Each layer has a gated shared expert as wide as the others. A row marked `products` runs only the layer's matrix
products, on rows that are already sorted. A step includes the norm and the residual, and is in wall time, because its
kernels overlap. Its floor counts the experts that an even router would choose.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

import jax_ssm
from benchmarks.harness import Row, case_name, implementations, normal, random_parameters, with_training
from jax_ssm import nn
from jax_ssm._ops.project.api import Norm
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._part import Block, Memory

Shape = tuple[int, int, int, int, int]
_STEPS = 16  # in one call, each with tokens of its own, so that the chosen experts are seldom in L2


@functools.cache
def _abstract(shape: Shape, implementation: Any = None) -> nn.Experts:
    _, d, e, k, h = shape
    sizes: dict[str, Any] = {"hidden_features": h, "num_experts": e, "top_k": k, "shared_features": h}
    keywords = {
        "shared_gate": True,
        "dtype": jnp.bfloat16,
        "param_dtype": jnp.bfloat16,
        "implementation": implementation,
    }
    return nnx.eval_shape(lambda: nn.Experts(d, **sizes, **keywords, rngs=nnx.Rngs(0)))


def _layer(shape: Shape, weights: list[Array], implementation: str) -> nn.Experts:
    return jax.tree.unflatten(jax.tree.structure(_abstract(shape, implementation)), weights)


def _operations(shape: Shape) -> int:
    t, d, e, k, h = shape
    return 2 * t * d * (3 * h * (k + 1) + e)


def layer_rows(shape: Shape) -> list[Row]:
    def inputs() -> dict[str, Any]:
        return {"x": normal(1, *shape[:2]), "weights": random_parameters(_abstract(shape))}

    def call(x: Array, weights: list[Array], implementation: str) -> Any:
        return _layer(shape, weights, implementation)(x)

    return with_training(Row(case_name("experts", shape), inputs, implementations(call, "cuda"), _operations(shape)))


def product_rows(shape: Shape) -> list[Row]:
    t, d, e, k, h = shape

    def inputs() -> dict[str, Any]:
        return {
            "grouped": [(normal(t * k, i), normal(e, i, o)) for i, o in ((d, 2 * h), (h, d))],
            "dense": [(normal(t, i), normal(i, o)) for i, o in ((d, e), (d, 2 * h), (h, d))],
            "sizes": jnp.asarray(np.random.default_rng(0).multinomial(t * k, [1 / e] * e), jnp.int32),
        }

    def call(grouped: list[Any], dense: list[Any], sizes: Array, implementation: Any) -> list[Array]:
        routed = [jax_ssm.grouped_matmul(x, stack, sizes, implementation=implementation) for x, stack in grouped]
        return routed + [x @ kernel for x, kernel in dense]

    name = case_name("experts", shape, "products")
    return with_training(Row(name, inputs, implementations(call, "cuda"), _operations(shape)))


def step_row(shape: Shape) -> Row:
    t, d, e, k, h = shape

    def inputs() -> dict[str, Any]:
        xs = [normal(t, 1, d, dtype=jnp.float32) for _ in range(_STEPS)]
        return {"xs": xs, "scale": normal(d), "weights": random_parameters(_abstract(shape))}

    def call(xs: list[Array], scale: Array, weights: list[Array], implementation: str) -> Array:
        layer, total = _layer(shape, weights, implementation), xs[0]
        for each in xs:
            x, total = lax.optimization_barrier((each, total))  # or XLA would join the steps' dense products
            total = layer.forward(x, Memory(), Batch(), Block(Norm(scale, 1e-6), total)).y
        return total

    chosen = e * (1 - (1 - k / e) ** t)
    read = round(2 * d * (3 * h * (chosen + 1) + e))
    name = f"{case_name('experts', shape)}/step"
    return Row(name, inputs, implementations(call, "cuda"), _operations(shape), read, wall=True, steps=_STEPS)


def rows() -> list[Row]:
    qwen = (2048, 256, 8, 512)  # Qwen3.5-35B-A3B
    steps = [step_row((tokens, *qwen)) for tokens in (1, 8, 16, 64, 256)]
    return [*layer_rows((8192, *qwen)), *product_rows((8192, *qwen)), *steps]
