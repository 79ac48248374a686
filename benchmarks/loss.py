"""The mean cross-entropy of a linear head in bfloat16. Shapes are (tokens, width, vocabulary)."""

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jax_ssm
from benchmarks.harness import Row, case_name, implementations, normal, with_training


def with_all_logits(x: Array, table: Array, labels: Array) -> Array:
    logits = jnp.dot(x, table.T, preferred_element_type=jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def loss_rows(tokens: int, width: int, vocabulary: int) -> list[Row]:
    def inputs() -> dict[str, Array]:
        labels = jnp.asarray(np.random.default_rng(0).integers(vocabulary, size=tokens), jnp.int32)
        return {"x": normal(tokens, width), "table": normal(vocabulary, width) * width**-0.5, "labels": labels}

    calls = implementations(jax_ssm.linear_cross_entropy, "cuda") | {"xla": with_all_logits}
    name = case_name("loss", (tokens, width, vocabulary))
    return with_training(Row(name, inputs, calls, 2 * tokens * width * vocabulary))


def rows() -> list[Row]:
    return loss_rows(16384, 2048, 128256)
