"""The linear maps of every layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jax_ssm._core.backend import check_request
from jax_ssm._core.call import Implementation
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import widest
from jax_ssm._ops.project.api import Norm, Residual, project, split_residual
from jax_ssm._ops.project.pair import Matrices
from jax_ssm._ops.project.xla import add_residual, gate_and_normalize
from jax_ssm.nn._initializers import draw, fan_in_uniform
from jax_ssm.nn._mesh import MeshAxes, Role, check_mesh, parameter, place, split_if_even


@dataclass(frozen=True)
class Settings:
    """The keywords that every layer takes, and hands to its parts."""

    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    mesh_axes: MeshAxes | None = None
    implementation: Implementation = None

    def check(self, check: Arguments, *, groups: int = 1, **counts: int) -> None:
        """Refuses what a layer with these `counts`, of heads or features, cannot use."""
        check.floating_dtype("param_dtype", self.param_dtype)
        if self.dtype is not None:
            check.floating_dtype("dtype", self.dtype)
        check_request(check.op, self.implementation, None)
        check_mesh(check, self.mesh_axes, groups, counts)

    def dtype_for(self, x: Array) -> DTypeLike:
        """The dtype to compute in. As in Flax, that is by default the wider of the input's and the parameters'."""
        return widest(x.dtype, self.param_dtype) if self.dtype is None else self.dtype

    def cast(self, x: Array) -> Array:
        return x.astype(self.dtype_for(x))

    @property
    def state_dtype(self) -> DTypeLike:
        """The dtype of the activations that a state keeps."""
        return self.param_dtype if self.dtype is None else self.dtype

    def project(
        self,
        x: Array,
        *projections: Callable[[Array], Array],
        gate: Array | None = None,
        norm: Norm | None = None,
        residual: Array | Residual | None = None,
        copies: Sequence[Array] = (),
        name: str | None = None,
    ) -> list[Array]:
        """`residual + projection(norm(x · silu(gate)))` for each projection. A few rows take one launch.

        A layer calls its projections only through this, since a user may have replaced one with another module.
        `copies` are those of `Block`, and `name` is that of the results, for a policy of `jax.checkpoint`.
        """
        dtype, modules = self.dtype_for(x), list[Any](projections)
        x = x if norm else x.astype(dtype)
        if not are_fusable(modules):
            x = gate_and_normalize(x, gate, *(norm or ()), dtype=dtype)
            ys = [add_residual(module(x).astype(dtype), *split_residual(residual)) for module in modules]
        else:
            weights = weights_of(modules, dtype)
            ys = project(
                x, *weights, gate=gate, norm=norm, residual=residual, copies=copies, implementation=self.implementation
            )
            ys = [place(y, self.mesh_axes, *[...] * (y.ndim - 1), p.outputs) for y, p in zip(ys, modules, strict=True)]
        return ys if name is None else [checkpoint_name(y, name) for y in ys]

    def fused_operands(
        self,
        x: Array,
        inward: Sequence[Any],
        outward: Any,
        norms: tuple[Norm | None, Norm | None],
        upcoming: Array | None,
    ) -> tuple[Array, Matrices, Matrices] | None:
        """The first arguments of an op that holds a part's first and last projections. None if none may read them."""
        if self.mesh_axes is not None or not are_fusable([*inward, outward]):
            return None
        dtype = self.dtype_for(x)
        first = Matrices(*weights_of(inward, dtype), norms[0])
        return x if norms[0] else x.astype(dtype), first, Matrices(*weights_of([outward], dtype), norms[1], upcoming)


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
        kernel_init: nnx.Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.settings = settings
        self.inputs: Role = "tensor" if split == "inputs" else None
        self.outputs: Role = "tensor" if split == "outputs" else None
        axes, dtype = settings.mesh_axes, settings.param_dtype
        roles: tuple[Role, Role]
        if split == "inputs":
            roles = (self.inputs, split_if_even(axes, out_features, "fsdp"))
        else:
            roles = (split_if_even(axes, in_features, "fsdp"), self.outputs)
        self.roles = roles
        kernel = draw(kernel_init or fan_in_uniform(), rngs, (in_features, out_features), dtype)
        self.kernel = parameter(kernel, axes, *roles)
        self.bias = parameter(jnp.zeros(out_features, dtype), axes, self.outputs) if use_bias else None

    def gathered(self, dtype: DTypeLike) -> Array:
        """The kernel, whole along FSDP's axes. Stating its stored layout first gives its gradient that layout too."""
        axes = self.settings.mesh_axes
        kernel = place(place(self.kernel[...].astype(dtype), axes, *self.roles), axes, self.inputs, self.outputs)
        return checkpoint_name(kernel, "kernel")

    def __call__(self, x: Array) -> Array:
        x = self.settings.cast(x)
        return self.with_weights(x, weights_of([self], x.dtype))

    def with_weights(self, x: Array, weights: tuple[list[Array], list[Array | None]]) -> Array:
        """The call, given the result of `weights_of`."""
        [y] = project(x, *weights, implementation=self.settings.implementation)
        return place(y, self.settings.mesh_axes, *[...] * (y.ndim - 1), self.outputs)


def are_fusable(projections: Sequence[Any]) -> bool:
    """Whether a kernel may read these modules' weights in place of calling them."""
    return all(type(projection) is Projection for projection in projections)


def first_matrix(part: Any) -> Array | None:
    """One of the widest matrices of a part's `in_proj`, if a kernel would read it where it lies."""
    found = getattr(part, "in_proj", None)
    projections = [found[name] for name in sorted(found)] if isinstance(found, nnx.Dict) else []
    if not (projections and are_fusable(projections)) or part.settings.mesh_axes is not None:
        return None
    kernel = max((each.kernel[...] for each in projections), key=lambda kernel: kernel.shape[1])
    return kernel if kernel.dtype == part.settings.state_dtype else None


def weights_of(projections: Sequence[Projection], dtype: DTypeLike) -> tuple[list[Array], list[Array | None]]:
    """The kernels and the biases."""
    biases = [None if p.bias is None else p.bias[...].astype(dtype) for p in projections]
    return [p.gathered(dtype) for p in projections], biases
