"""A whole `nn.Mamba2` in bfloat16, with its projections. Shapes are (b, t, in_features)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from benchmarks.harness import Row, case_name, implementations, normal, random_parameters, with_training
from jax_ssm import nn


def layer_rows(b: int, t: int, width: int) -> list[Row]:
    def abstract(implementation: Any = None) -> nn.Mamba2:
        keywords = {"param_dtype": jnp.bfloat16, "implementation": implementation}
        return nnx.eval_shape(lambda: nn.Mamba2(width, **keywords, rngs=nnx.Rngs(0)))

    def call(x: Array, weights: list[Array], implementation: str) -> Array:
        return jax.tree.unflatten(jax.tree.structure(abstract(implementation)), weights)(x)

    def inputs() -> dict[str, Any]:
        return {"x": normal(b, t, width), "weights": random_parameters(abstract())}

    matrices = width * (3 * 2 * width + 2 * 128 + 2 * width // 64)  # z, x and out_proj; B and C; dt
    return with_training(
        Row(case_name("layer", (b, t, width)), inputs, implementations(call, "cuda"), 2 * b * t * matrices)
    )


def rows() -> list[Row]:
    return layer_rows(8, 4096, 2560)
