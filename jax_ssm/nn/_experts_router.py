"""The router of `Experts`."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._ops.project.products import products
from jax_ssm.nn._initializers import draw
from jax_ssm.nn._mesh import parameter, place, split_if_even
from jax_ssm.nn._projection import Settings

_COLUMNS = 8  # a product whose width is no multiple of this takes several times as long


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
        if self.shared_gate is None:
            return _wide_product(x, kernels[0]), None
        count = self.kernel.shape[1]
        joined = jnp.pad(jnp.concatenate(kernels, axis=1), [(0, 0), (0, -(count + 1) % _COLUMNS)])
        logits = _wide_product(x, lax.optimization_barrier(joined))  # or XLA would join them anew for each product
        return logits[..., :count], logits[..., count : count + 1]

    def bias(self, dtype: DTypeLike) -> Array | None:
        return None if self.selection_bias is None else self.selection_bias[...].astype(dtype)


@jax.custom_jvp
def _wide_product(x: Array, kernel: Array) -> Array:
    """Logits that are rounded to 16 bits would often tie."""
    return products(x, [kernel], at_least_float32(x.dtype))[0]


@_wide_product.defjvp
def _narrow_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The backward products stay in the dtype of `x`. In float32 they would need a wide copy of it."""
    _, narrow = jax.jvp(lambda x, kernel: products(x, [kernel], x.dtype)[0], primals, tangents)
    return _wide_product(*primals), narrow.astype(at_least_float32(narrow.dtype))
