"""The linear maps of every layer."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jax_ssm._core.call import Implementation
from jax_ssm.nn._mesh import MeshAxes, Role, explicit_sharding, parameter, place, split_if_even


@dataclass(frozen=True)
class Settings:
    """The keywords that every layer takes, and hands to its parts."""

    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    mesh_axes: MeshAxes | None = None
    implementation: Implementation = None

    def cast(self, x: Array) -> Array:
        """`x` in the dtype to compute in. As in Flax, that is by default the wider of its own and the parameters'."""
        return x.astype(jnp.promote_types(x.dtype, self.param_dtype) if self.dtype is None else self.dtype)

    @property
    def state_dtype(self) -> DTypeLike:
        """The dtype of the activations that a state keeps."""
        return self.param_dtype if self.dtype is None else self.dtype


# PyTorch's default for a linear layer, which the papers' code uses: uniform within 1 / sqrt(fan in).
fan_in_uniform = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class Projection(nnx.Module):
    """`x @ kernel + bias`, with a kernel of `(in_features, out_features)`.

    `split` names the side that tensor parallelism divides. Split inputs cost one all-reduce of the outputs.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        settings: Settings,
        *,
        split: Literal["inputs", "outputs"] | None,
        use_bias: bool = False,
        kernel_init: nnx.Initializer = fan_in_uniform,
        rngs: nnx.Rngs,
    ) -> None:
        self.settings = settings
        self.inputs: Role = "tensor" if split == "inputs" else None
        self.outputs: Role = "tensor" if split == "outputs" else None
        axes, dtype = settings.mesh_axes, settings.param_dtype
        if split == "inputs":
            roles = (self.inputs, split_if_even(axes, out_features, "fsdp"))
        else:
            roles = (split_if_even(axes, in_features, "fsdp"), self.outputs)
        self.kernel = parameter(kernel_init(rngs.params(), (in_features, out_features), dtype), axes, *roles)
        self.bias = parameter(jnp.zeros(out_features, dtype), axes, self.outputs) if use_bias else None

    def __call__(self, x: Array) -> Array:
        return project(x, self)[0]


def project(x: Array, *projections: Projection) -> list[Array]:
    """Applies projections of one layer to the same `x`, `(b, t, in_features)`."""
    settings = projections[0].settings
    x, axes = settings.cast(x), settings.mesh_axes
    kernels = [place(p.kernel[...].astype(x.dtype), axes, p.inputs, p.outputs) for p in projections]
    biases = [None if p.bias is None else p.bias[...].astype(x.dtype) for p in projections]
    # XLA merges products that share an operand by joining their weights, on every call. The barrier hides the sharing.
    copies = lax.optimization_barrier([x] * len(kernels)) if len(kernels) > 1 else [x]
    ys = []
    for projection, copy, kernel, bias in zip(projections, copies, kernels, biases, strict=True):
        roles = (*[...] * (x.ndim - 1), projection.outputs)
        y = jnp.dot(copy, kernel, precision=precision(x.dtype), out_sharding=explicit_sharding(x, axes, *roles))
        y = place(y, axes, *roles)
        ys.append(y if bias is None else y + bias)
    return ys


def precision(dtype: DTypeLike) -> lax.Precision | None:
    """Float32 means float32, unless the user has set `jax.default_matmul_precision`."""
    chosen = jax.config.jax_default_matmul_precision is not None  # type: ignore[attr-defined]
    return None if chosen or jnp.dtype(dtype).itemsize < 4 else lax.Precision.HIGHEST
