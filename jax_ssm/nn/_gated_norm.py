"""The gated norm of Mamba-2."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float

from jax_ssm._core.call import Implementation
from jax_ssm._core.checks import Arguments
from jax_ssm._ops.gated_norm.api import Settings as NormSettings
from jax_ssm._ops.gated_norm.api import gated_norm, gated_norm_then, plain_gated_norm
from jax_ssm.nn._mesh import MeshAxes, parameter, split_if_even
from jax_ssm.nn._norm import check_epsilon
from jax_ssm.nn._projection import Settings, are_fusable, weights_of


class GatedRMSNorm(nnx.Module):
    """`rms_norm(x · silu(z)) · scale`, with each of `num_groups` runs of features normalised apart.

    Args:
      num_features: The size of the last axis.
      num_groups: Divides `num_features`.
      epsilon: Added to the mean square.
      norm_before_gate: Computes `rms_norm(x) · scale · silu(z)` instead.
      dtype: Of the result; by default the wider of the input's and `param_dtype`. Sums are float32.
      param_dtype: Of `scale`.
      mesh_axes: Its tensor axes split the features. A group that spans shards costs an all-reduce of a scalar a token.
      implementation: As for the ops.
      rngs: Unused, since `scale` starts at one.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm.nn
      >>> norm = jax_ssm.nn.GatedRMSNorm(2, epsilon=0.0)
      >>> [round(value, 4) for value in norm(jnp.array([3.0, -3.0]), jnp.ones(2)).tolist()]
      [1.0, -1.0]
    """

    def __init__(
        self,
        num_features: int,
        *,
        num_groups: int = 1,
        epsilon: float = 1e-5,
        norm_before_gate: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        mesh_axes: MeshAxes | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check = Arguments("GatedRMSNorm")
        self.num_features = check.integer("num_features", num_features, minimum=1)
        self.num_groups = check.integer("num_groups", num_groups, minimum=1)
        if num_features % num_groups:
            check.fail(f"num_groups is {num_groups}, but must divide the {num_features} features.")
        self.epsilon = check_epsilon(check, epsilon)
        self.norm_before_gate = check.flag("norm_before_gate", norm_before_gate)
        self.settings = Settings(dtype, param_dtype, mesh_axes, implementation)
        self.settings.check(check, features=num_features)
        self._spans_shards = split_if_even(mesh_axes, num_groups) is None
        self.scale = parameter(jnp.ones(num_features, param_dtype), mesh_axes, "tensor")

    def __call__(self, x: Float[ArrayLike, "*rows d"], z: Float[ArrayLike, "*rows d"]) -> Float[Array, "*rows d"]:
        check = Arguments("GatedRMSNorm")
        inputs, gates = check.floating("x", x), check.floating("z", z)
        if inputs.shape[-1:] != (self.num_features,) or gates.shape != inputs.shape:
            check.fail(
                f"x is {inputs.shape} and z {gates.shape}, but both must be the same (..., {self.num_features})."
            )
        norm = (
            plain_gated_norm if self._spans_shards else partial(gated_norm, implementation=self.settings.implementation)
        )
        return norm(
            self.settings.cast(inputs),
            self.settings.cast(gates),
            self.scale[...],
            num_groups=self.num_groups,
            epsilon=self.epsilon,
            norm_before_gate=self.norm_before_gate,
        )


def normalize_and_project(norm: Any, projection: Any, x: Array, z: Array) -> Array | None:
    """`projection(norm(x, z))`, whose backward pass keeps nothing from between them. None if that cannot serve."""
    if type(norm) is not GatedRMSNorm or norm._spans_shards or not are_fusable([projection]):
        return None
    if (implementation := norm.settings.implementation) == "xla":  # which promises all derivatives
        return None
    settings = NormSettings(norm.num_groups, norm.epsilon, norm.norm_before_gate, implementation)
    x, z = norm.settings.cast(x), norm.settings.cast(z)
    return gated_norm_then(projection.with_weights, settings, x, z, norm.scale[...], weights_of([projection], x.dtype))
