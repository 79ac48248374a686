"""The two ends of a model: from tokens to features, and from features to logits."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.precision import linear_precision
from jax_ssm.nn._initializers import draw
from jax_ssm.nn._mesh import check_under_mesh, explicit_sharding, parameter, place, split_if_even
from jax_ssm.nn._projection import Settings


class Embedding(nnx.Module):
    """A vector for each token, `(vocabulary, width)`. Tensor parallelism splits the vocabulary."""

    def __init__(
        self, vocabulary: int, width: int, settings: Settings, initializer: nnx.Initializer | None, rngs: nnx.Rngs
    ) -> None:
        self.mesh_axes = axes = settings.mesh_axes
        self.role = split_if_even(axes, vocabulary)
        table = draw(initializer or nnx.initializers.normal(0.02), rngs, (vocabulary, width), settings.param_dtype)
        self.embedding = parameter(table, axes, self.role, split_if_even(axes, width, "fsdp"))

    def __call__(self, tokens: Array) -> Array:
        """A token outside the vocabulary gives NaN."""
        table = place(self.embedding[...], self.mesh_axes, self.role, None)
        sharding = explicit_sharding(tokens, self.mesh_axes, ..., ..., None)
        if sharding is None and any(jax.typeof(table).sharding.spec):
            check_under_mesh(Arguments("CausalLM"), self.mesh_axes)
        return table.at[tokens].get(mode="fill", wrap_negative_indices=False, out_sharding=sharding)

    def attend(self, x: Array) -> Array:
        """The product of `x` with each token's vector, in at least float32."""
        return jnp.einsum(
            "...d,vd->...v",
            x,
            place(self.embedding[...].astype(x.dtype), self.mesh_axes, self.role, None),
            precision=linear_precision(x.dtype),
            preferred_element_type=at_least_float32(x.dtype),
            out_sharding=explicit_sharding(x, self.mesh_axes, *[...] * (x.ndim - 1), None),
        )


def cross_entropy(logits: Array, labels: Array) -> Array:
    """Each row's loss from whole logits, with the labels of `linear_cross_entropy`."""
    classes = logits.shape[-1]
    log_probs = jax.nn.log_softmax(logits.astype(at_least_float32(logits.dtype)))
    losses = -jnp.where(jax.nn.one_hot(labels, classes, dtype=bool), log_probs, 0).sum(axis=-1)
    return jnp.where(labels >= classes, jnp.nan, losses)
