"""Lays parameters and activations out on the user's mesh, whether its axes are Auto or Explicit."""

import functools
import math
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_ssm._core.checks import Arguments
from jax_ssm._core.sharding import mesh_of

Role = Literal["fsdp", "tensor"] | None  # which of the `MeshAxes` splits an axis of an array


@dataclass(frozen=True, kw_only=True)
class MeshAxes:
    """The axes of your mesh that a layer shards its weights on. Build the layer under `jax.set_mesh`.

    Attributes:
      fsdp: Splits each matrix along the model's width. A matrix is gathered just before it is used.
      tensor: Splits heads and channels, in weights, activations and states.
    """

    fsdp: str | tuple[str, ...] | None = None
    tensor: str | tuple[str, ...] | None = None


def shards(mesh_axes: MeshAxes | None, role: Role = "tensor") -> int:
    """How many ways the current mesh splits for this role."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return math.prod(sizes.get(axis, 1) for axis in _names(mesh_axes, role))


def split_if_even(mesh_axes: MeshAxes | None, count: int, role: Role = "tensor") -> Role:
    """`role` if each of its shards can have whole items out of `count`, such as groups. Otherwise all hold them all."""
    return role if count % shards(mesh_axes, role) == 0 else None


def check_mesh(check: Arguments, mesh_axes: MeshAxes | None, groups: int, counts: dict[str, int]) -> None:
    """Checks that the current mesh has the axes, and that its tensor shards divide `counts` and cut no group."""
    if mesh_axes is None:
        return
    if not isinstance(mesh_axes, MeshAxes):
        check.fail(f"mesh_axes is {mesh_axes!r}. Pass jax_ssm.nn.MeshAxes(fsdp=..., tensor=...).", TypeError)
    known = jax.sharding.get_abstract_mesh().axis_names
    for axis in _names(mesh_axes, "fsdp") + _names(mesh_axes, "tensor"):
        if axis not in known:
            check.fail(f"mesh_axes names {axis!r}, but the current mesh has axes {known}. Build under jax.set_mesh.")
    ways = shards(mesh_axes)
    for name, count in counts.items():
        if count % ways:
            check.fail(f"{ways} tensor shards do not divide its {count} {name}. Use a size that does.")
    if groups % ways and ways % groups:
        check.fail(f"{ways} tensor shards cut across its {groups} groups of heads. Use a divisor or a multiple.")


def check_under_mesh(check: Arguments, mesh_axes: MeshAxes | None) -> None:
    """Checks that a model which was built with `mesh_axes` is being changed under its mesh."""
    known = jax.sharding.get_abstract_mesh().axis_names
    for axis in _names(mesh_axes, "fsdp") + _names(mesh_axes, "tensor"):
        if axis not in known:
            check.fail(f"the model is sharded on {axis!r}, which the current mesh lacks. Call this under jax.set_mesh.")


def parameter(value: Array, mesh_axes: MeshAxes | None, *roles: Role, kind: type[nnx.Param] = nnx.Param) -> nnx.Param:
    """A parameter whose leading axes are split by `roles`."""
    if mesh_axes is None:
        return kind(value)
    roles += (None,) * (value.ndim - len(roles))
    return kind(value, out_sharding=tuple(role and getattr(mesh_axes, role) for role in roles))


def zeros(shape: tuple[int, ...], dtype: DTypeLike, mesh_axes: MeshAxes | None, *roles: Role) -> Array:
    """Zeros whose leading axes are split by `roles`. No device ever holds them all."""
    if mesh_axes is None:
        return jnp.zeros(shape, dtype)
    return _sharded_zeros(shape, jnp.dtype(dtype), mesh_axes, roles + (None,) * (len(shape) - len(roles)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _sharded_zeros(shape: tuple[int, ...], dtype: DTypeLike, mesh_axes: MeshAxes, roles: tuple[Role, ...]) -> Array:
    return place(jnp.zeros(shape, dtype), mesh_axes, *roles)


def place(x: Array, mesh_axes: MeshAxes | None, *roles: Role | EllipsisType) -> Array:
    """Shards `x` by a role for each axis. `...` stands for one axis, which stays as it is."""
    if mesh_axes is None:
        return x
    mesh = mesh_of([jax.typeof(x)])
    if mesh.explicit_axes:
        x = jax.sharding.reshard(x, explicit_sharding(x, mesh_axes, *roles))
    if mesh.auto_axes:
        spec = [PartitionSpec.UNCONSTRAINED if r is ... else _among(mesh.auto_axes, mesh_axes, r) for r in roles]
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*spec)))
    return x


def explicit_sharding(x: Array, mesh_axes: MeshAxes | None, *roles: Role | EllipsisType) -> NamedSharding | None:
    """An `out_sharding` by `roles`, in which `...` follows the same axis of `x`. None without Explicit axes."""
    mesh: AbstractMesh = mesh_of([jax.typeof(x)])
    if not mesh.explicit_axes:
        return None
    current = jax.typeof(x).sharding.spec
    spec = [current[i] if r is ... else _among(mesh.explicit_axes, mesh_axes, r) for i, r in enumerate(roles)]
    return NamedSharding(mesh, PartitionSpec(*spec))


def _names(mesh_axes: MeshAxes | None, role: Role) -> tuple[str, ...]:
    return tuple(jax.tree.leaves(getattr(mesh_axes, role))) if mesh_axes and role else ()


def _among(axes: tuple[Any, ...], mesh_axes: MeshAxes | None, role: Role) -> tuple[str, ...] | None:
    return tuple(axis for axis in _names(mesh_axes, role) if axis in axes) or None
