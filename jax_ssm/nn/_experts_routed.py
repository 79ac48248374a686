"""The routed experts of `Experts`. Each device sorts its own tokens, and runs its slice of every expert on them."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_ssm._core.call import Implementation
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.sharding import mesh_of, vary_alike
from jax_ssm._ops.dispatch.api import combine, dispatch
from jax_ssm._ops.expert_activation.api import expert_activation
from jax_ssm._ops.grouped_matmul.api import grouped_matmul
from jax_ssm._ops.route.api import route
from jax_ssm._ops.route.xla import Rule
from jax_ssm.nn._mesh import Role, parameter, place, split_if_even
from jax_ssm.nn._projection import Settings

_Axes = tuple[str, ...]  # of a mesh
_NAME = "experts"  # for `jax.checkpoint`. Sorted rows mean nothing without their routes, so one name keeps both.


class _Operands(NamedTuple):
    x: Array  # (b, t, width)
    logits: Array  # (b, t, e)
    real: Array | None  # (b, t)
    bias: Array | None  # (e,)
    in_kernel: Array
    out_kernel: Array


class Routed(nnx.Module):
    """`in_kernel` is `(e, width, hidden)` and `out_kernel` is `(e, hidden, width)`.

    If gated, `in_kernel` has twice the columns: each gate, and then the column that it gates. So any even run of the
    columns is whole, whether a tensor shard holds it or a block of a kernel.
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        num_experts: int,
        settings: Settings,
        *,
        gated: bool,
        inits: tuple[nnx.Initializer, nnx.Initializer],
        rngs: nnx.Rngs,
    ) -> None:
        self.settings, self.gated = settings, gated
        axes, dtype = settings.mesh_axes, settings.param_dtype
        self.width: Role = split_if_even(axes, width, "fsdp")

        def stack(initializer: nnx.Initializer, *shape: int) -> Array:
            keys = jax.random.split(rngs.params(), num_experts)
            return jax.vmap(lambda key: initializer(key, shape, at_least_float32(dtype)))(keys).astype(dtype)

        self.in_kernel = parameter(stack(inits[0], width, (1 + gated) * hidden), axes, None, self.width, "tensor")
        self.out_kernel = parameter(stack(inits[1], hidden, width), axes, None, "tensor", self.width)

    def gathered(self, dtype: DTypeLike) -> tuple[Array, Array]:
        """The kernels, as `Projection.gathered` gives its own."""
        axes = self.settings.mesh_axes
        inward = place(
            place(self.in_kernel[...].astype(dtype), axes, None, self.width, "tensor"), axes, None, None, "tensor"
        )
        outward = place(
            place(self.out_kernel[...].astype(dtype), axes, None, "tensor", self.width), axes, None, "tensor", None
        )
        return checkpoint_name(inward, "kernel"), checkpoint_name(outward, "kernel")

    def __call__(
        self, x: Array, logits: Array, real: Array | None, bias: Array | None, rule: Rule
    ) -> tuple[Array, Array]:
        """The weighted sum of each token's experts, and how many real tokens each expert got."""
        axes = self.settings.mesh_axes
        tensor = tuple(jax.tree.leaves(axes and axes.tensor))
        real = None if real is None else jnp.broadcast_to(real, x.shape[:2])
        operands = _Operands(x, logits, real, bias, *self.gathered(x.dtype))
        return _on_all_devices(operands, tensor, rule, self.gated, self.settings.implementation)


def _on_one_device(operands: _Operands, rule: Rule, gated: bool, implementation: Implementation) -> tuple[Array, Array]:
    x, logits, real = jax.tree.map(lambda x: lax.collapse(x, 0, 2), operands[:3])
    weights, places, sizes = route(logits, operands.bias, real, rule, name=_NAME, implementation=implementation)
    rows = dispatch(x, places, implementation)
    rows = checkpoint_name(grouped_matmul(rows, operands.in_kernel, sizes, implementation=implementation), _NAME)
    # With the weights applied here, no gradient needs the output of the second product.
    rows = expert_activation(rows, weights, places, gated=gated, implementation=implementation)
    rows = grouped_matmul(rows, operands.out_kernel, sizes, implementation=implementation)
    return combine(rows, places, implementation).reshape(operands.x.shape), sizes


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _on_all_devices(
    operands: _Operands, tensor: _Axes, rule: Rule, gated: bool, implementation: Implementation
) -> tuple[Array, Array]:
    mesh = mesh_of(map(jax.typeof, jax.tree.leaves(operands)))
    if len(mesh.manual_axes) == len(mesh.axis_names):
        return _on_one_device(vary_alike(operands), rule, gated, implementation)
    tensor = tuple(axis for axis in tensor if axis in mesh.axis_names and axis not in mesh.manual_axes)
    batch, time = _token_axes(operands.x, mesh, tensor)

    def shard(operands: _Operands) -> tuple[Array, Array]:
        y, sizes = _on_one_device(operands, rule, gated, implementation)
        return lax.psum(y, tensor), lax.psum(sizes, batch + time)

    def specs(among: _Axes) -> _Operands:
        b, t, h = (tuple(axis for axis in axes if axis in among) or None for axes in (batch, time, tensor))
        entries = [(b, t), (b, t), (b, t), (), (None, None, h), (None, h)]
        return _Operands(*(None if x is None else PartitionSpec(*e) for x, e in zip(operands, entries, strict=True)))  # type: ignore[arg-type]

    if mesh.explicit_axes:
        operands = jax.sharding.reshard(operands, jax.tree.map(partial(NamedSharding, mesh), specs(mesh.explicit_axes)))
    in_specs = specs(mesh.axis_names)
    # As in `sharding.manually`: JAX cannot lower the residuals of a shard_map within another.
    body = jax.checkpoint(shard) if mesh.manual_axes else shard
    return jax.shard_map(body, mesh=mesh, in_specs=(in_specs,), out_specs=(in_specs.x, PartitionSpec()))(operands)


def _token_axes(x: Array, mesh: AbstractMesh, tensor: _Axes) -> tuple[_Axes, _Axes]:
    """The mesh axes that split the batch, and those that split time.

    Explicit axes do as they do in `x`. Nothing says what the Auto axes do, so each splits whichever it divides.
    """
    spec = jax.typeof(x).sharding.spec
    batch, time = ([axis for axis in jax.tree.leaves(spec[i]) if axis not in tensor] for i in (0, 1))
    for axis in mesh.auto_axes:
        for size, axes in zip(x.shape, (batch, time), strict=False):
            if axis not in tensor and size and size % math.prod(mesh.shape[each] for each in (*axes, axis)) == 0:
                axes.append(axis)
                break
    return tuple(batch), tuple(time)
