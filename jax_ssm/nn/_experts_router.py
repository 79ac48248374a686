"""The router of `Experts`."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._ops.project.products import products
from jax_ssm.nn._initializers import draw
from jax_ssm.nn._mesh import parameter, place, split_if_even
from jax_ssm.nn._projection import Settings


class SelectionBias(nnx.Variable):
    """Added to the scores to choose the experts, but not to weigh them. It is no `Param`, so optimisers leave it be."""


class Router(nnx.Module):
    """Gives a logit for each expert, and one for the gate of the shared expert."""

    def __init__(
        self,
        in_features: int,
        num_experts: int,
        settings: Settings,
        *,
        selection_bias: bool,
        shared_gate: bool,
        kernel_init: nnx.Initializer,
        rngs: nnx.Rngs,
    ) -> None:
        self.settings = settings
        axes, dtype = settings.mesh_axes, settings.param_dtype
        self.rows = split_if_even(axes, in_features, "fsdp")

        def matrix(columns: int) -> nnx.Param:
            return parameter(draw(kernel_init, rngs, (in_features, columns), dtype), axes, self.rows)

        self.kernel = matrix(num_experts)
        self.shared_gate = matrix(1) if shared_gate else None
        bias = jnp.zeros(num_experts, at_least_float32(dtype))
        self.selection_bias = parameter(bias, axes, kind=SelectionBias) if selection_bias else None  # type: ignore[arg-type]

    def __call__(self, x: Array) -> tuple[Array, Array | None]:
        """The logits of the experts and of any gate, in at least float32."""
        axes, x = self.settings.mesh_axes, self.settings.cast(x)
        stored = [kernel[...].astype(x.dtype) for kernel in (self.kernel, self.shared_gate) if kernel is not None]
        kernels = [place(place(kernel, axes, self.rows, None), axes, None, None) for kernel in stored]
        logits, *gate = _wide_products(x, kernels)
        return logits, gate[0] if gate else None

    def bias(self, dtype: DTypeLike) -> Array | None:
        return None if self.selection_bias is None else self.selection_bias[...].astype(dtype)


@jax.custom_jvp
def _wide_products(x: Array, kernels: list[Array]) -> list[Array]:
    """Logits that are rounded to 16 bits would often tie."""
    return products(x, kernels, at_least_float32(x.dtype))


@_wide_products.defjvp
def _narrow_tangents(
    primals: tuple[Array, list[Array]], tangents: tuple[Array, list[Array]]
) -> tuple[list[Array], list[Array]]:
    """The backward products stay in the dtype of `x`. In float32 they would need a wide copy of it."""
    _, narrow = jax.jvp(lambda x, kernels: products(x, kernels, x.dtype), primals, tangents)
    return _wide_products(*primals), [tangent.astype(at_least_float32(tangent.dtype)) for tangent in narrow]
