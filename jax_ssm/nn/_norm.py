"""The plain RMS norm."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._ops.project.api import Norm
from jax_ssm._ops.project.xla import rms_norm
from jax_ssm.nn._mesh import Role, parameter
from jax_ssm.nn._projection import Settings
from jax_ssm.nn._tensor import Tensor


class RMSNorm(nnx.Module):
    """`x / rms(x) · scale` on the last axis, computed in at least float32 and returned in the dtype of `x`.

    A `zero_centered` norm multiplies by `1 + scale`, and its `scale` starts at 0. The 1 is added in float32.
    """

    def __init__(
        self,
        features: int,
        epsilon: float,
        settings: Settings,
        *,
        role: Role = None,
        use_scale: bool = True,
        zero_centered: bool = False,
    ) -> None:
        self.epsilon = epsilon
        self.zero_centered = zero_centered
        initial = jnp.full(features, 0 if zero_centered else 1, settings.param_dtype)
        self.scale = parameter(initial, settings.mesh_axes, role) if use_scale else None

    def __call__(self, x: Array) -> Array:
        scale = None if self.scale is None else self.scale[...]
        wide = x.astype(at_least_float32(x.dtype))
        return rms_norm(wide, scale, self.epsilon, offset=float(self.zero_centered)).astype(x.dtype)

    def for_projection(self, multiplier: float = 1.0) -> Norm:
        """This norm times `multiplier`, for the projection that follows to apply."""
        assert self.scale is not None
        scale = self.scale[...]
        if multiplier != 1:
            scale = scale.astype(at_least_float32(scale.dtype)) * multiplier
        return Norm(scale, self.epsilon, offset=multiplier if self.zero_centered else 0.0)

    def tensors(self, name: str) -> Iterator[Tensor]:
        if self.scale is not None:
            yield Tensor(f"{name}.weight", [self.scale])


def check_epsilon(check: Arguments, epsilon: float, usual: str = "1e-5") -> float:
    if not 0 <= (value := check.real("epsilon", epsilon)) < math.inf:
        check.fail(f"epsilon is {value}, but must be finite and not negative. A usual value is {usual}.")
    return value
