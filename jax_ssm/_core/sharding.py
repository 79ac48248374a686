"""Divides a call among devices. XLA gathers the operands of a custom call, so it gets one that is already per shard."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, use_abstract_mesh

from jax_ssm._core.call import Arrays, Call
from jax_ssm._core.signature import Port, Signature

Plan = dict[str, tuple[str, ...]]  # letter -> the mesh axes that split it
Local = Callable[[Signature, Sequence[Array]], Sequence[Array]]  # serves arrays that are all on one device

_NO_MESH = AbstractMesh((), ())


def mesh_of(avals: Iterable[Any]) -> AbstractMesh:
    meshes = [jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in avals)]
    return next((mesh for mesh in meshes if not mesh.empty), _NO_MESH)


def spans_devices(arrays: Iterable[Array]) -> bool:
    mesh = mesh_of(map(jax.typeof, arrays))
    return any(size > 1 for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)


def varying(avals: Iterable[Any]) -> frozenset[str]:
    """The `shard_map` axes along which any of the values differ."""
    return frozenset(axis for x in avals for axis in x.manual_axis_type.varying)


def vary_alike(tree: Any) -> Any:
    """Makes all the arrays vary along the same `shard_map` axes. This transposes to the psum that a gradient needs."""
    axes = varying(map(jax.typeof, jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - varying([jax.typeof(x)])), to="varying"), tree)


def of_results(signature: Signature, avals: Sequence[Any]) -> tuple[NamedSharding, ...]:
    mesh = mesh_of(avals)
    return _shardings(mesh, _plan(signature, avals, mesh), signature.results)


def like(x: Array, aval: Any) -> Array:
    """Gives `x` the Explicit sharding of `aval`."""
    return jax.sharding.reshard(x, aval.sharding) if aval.sharding.mesh.explicit_axes else x


def gathered(x: Array, axis: int) -> Array:
    """`x` with no Explicit mesh axis on `axis`. JAX neither scans nor freely indexes along one."""
    given = jax.typeof(x).sharding
    if given.spec[axis] is None:
        return x
    spec = (None if i == axis else entry for i, entry in enumerate(given.spec))
    return jax.sharding.reshard(x, NamedSharding(given.mesh, PartitionSpec(*spec)))


def request_devices(avals: Sequence[Any]) -> Any:
    """A parameter that makes JAX hand the devices to the lowering, if the call is on Auto axes and so needs them.

    JAX does that only if it finds a `custom_partitioning` call in the jaxpr or in a jaxpr among the parameters. Ours
    appears too late, during lowering. The partitioner takes no empty axes, and has nothing to gain from them.
    """
    mesh = mesh_of(avals)
    on_auto_axes = mesh.auto_axes and not mesh.manual_axes and mesh.size > 1
    return _stand_in() if on_auto_axes and all(x.size for x in avals) else None


@functools.cache
def _stand_in() -> Any:
    nothing = custom_partitioning(lambda: ())
    nothing.def_partition(None)
    with use_abstract_mesh(_NO_MESH):
        return jax.make_jaxpr(nothing)()


def distributed(
    local: Local, call: Call, avals: Sequence[Any], *, on_auto_axes: bool
) -> Callable[..., Sequence[Array]]:
    """Returns a function of the whole operands that runs `local` on each device's share."""
    signature, mesh = call.signature, mesh_of(avals)
    plan = _plan(signature, avals, mesh)
    ins, outs = _shardings(mesh, plan, signature.operands), _shardings(mesh, plan, signature.results)
    if on_auto_axes:
        partitioned = _partitioned(local, call, mesh)
        return jax.sharding.auto_axes(partitioned, out_sharding=outs) if mesh.explicit_axes else partitioned
    if mesh.explicit_axes:
        shard, specs = functools.partial(_shard, local, call, plan), tuple(s.spec for s in outs)
        mapped = jax.shard_map(shard, out_specs=specs, axis_names=set(mesh.explicit_axes), check_vma=False)
        return lambda *xs: mapped(*jax.sharding.reshard(xs, ins))
    return lambda *xs: local(signature, xs)


def manually(f: Callable[[Plan, Arrays], Any], signature: Signature, operands: Arrays) -> Any:
    """Runs `f`, which may communicate and is differentiated by JAX, on each device's share under an Explicit mesh.

    It takes over every axis that is left, because XLA can abort on collectives in a `shard_map` over only some.
    """
    avals = [jax.typeof(x) for x in operands.values()]
    mesh = mesh_of(avals)
    plan = _plan(signature, avals, mesh)
    ins, outs = _shardings(mesh, plan, signature.operands), _shardings(mesh, plan, signature.results)

    def shard(*xs: Array) -> Any:
        groups = _unsplit_groups(signature, plan, xs)
        own = xs if groups == 1 else _pick_group(signature, xs, _own_group(plan, groups))
        return f(plan, dict(zip(operands, own, strict=True)))

    in_specs, out_specs = (tuple(s.spec for s in shardings) for shardings in (ins, outs))
    # JAX cannot lower the residuals of a shard_map within another, so there the backward pass recomputes them.
    body = jax.checkpoint(shard) if mesh.manual_axes else shard
    mapped = jax.shard_map(body, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    return jax.jit(lambda *xs: mapped(*jax.sharding.reshard(xs, ins)))(*operands.values())


def _partitioned(local: Local, call: Call, mesh: AbstractMesh) -> Callable[..., Sequence[Array]]:
    """On Auto axes shardings are known only inside the compiler, which calls back for the plan."""
    signature = call.signature

    def partition(_: Any, xs: Sequence[Any], __: Any) -> Any:  # the mesh that JAX passes is empty if no input is placed
        def shard(*xs: Array) -> Sequence[Array]:
            with use_abstract_mesh(_NO_MESH):  # the caller's mesh is still ambient, but these shapes are local
                return _shard(local, call, plan, *xs)

        # The rule only guides propagation. The shardings returned here are what keeps unsplit letters whole.
        plan = _plan(signature, xs, mesh)
        return mesh, shard, _shardings(mesh, plan, signature.results), _shardings(mesh, plan, signature.operands)

    unique = itertools.count()
    rule = " -> ".join(
        ", ".join(" ".join(f"one{next(unique)}" if c == "1" else c for c in port.letters) for port in ports)
        for ports in (signature.operands, signature.results)
    )
    whole = custom_partitioning(
        jax.jit(lambda *xs: tuple(local(signature, xs)))
    )  # jit hides constants, which it rejects
    whole.def_partition(partition, sharding_rule=rule, decode_shardings=False)
    return whole


def _shard(local: Local, call: Call, plan: Plan, *operands: Array) -> tuple[Array, ...]:
    """One device's share of the work. With fewer groups than head shards it is given every group."""
    signature, xs = replace(call.signature, plan=tuple(plan.items())), list(operands)

    def replicas(port: Port) -> tuple[str, ...]:
        kept = {axis for c in port.letters for axis in plan.get(c, ())}
        return tuple(axis for c in signature.split for axis in plan.get(c, ()) if axis not in kept)

    for i, port in enumerate(signature.operands):
        if port.shared and replicas(port):
            xs[i] = jnp.where(lax.axis_index(replicas(port)) == 0, xs[i], 0)

    groups = _unsplit_groups(signature, plan, xs)
    if groups == 1:
        ys = local(signature, xs)
    else:
        own = _own_group(plan, groups)
        if call.op.whole_groups:
            ys = local(replace(signature, operands=(*signature.operands, Port("own_group", "", own.dtype))), [*xs, own])
        else:
            ys = _in_group(local, signature, xs, own, groups)
    return tuple(y if p.shared else lax.psum(y, replicas(p)) for y, p in zip(ys, signature.results, strict=True))


def _unsplit_groups(signature: Signature, plan: Plan, xs: Sequence[Array]) -> int:
    """How many groups a shard is given, of which its heads use only one. 1 if it is given just its own."""
    return signature.sizes(xs).get("g", 1) if "h" in plan and "g" not in plan else 1


def _own_group(plan: Plan, groups: int) -> Array:
    return lax.axis_index(plan["h"]) * groups // lax.axis_size(plan["h"])


def _pick_group(signature: Signature, xs: Sequence[Array], own: Array) -> Sequence[Array]:
    axes = (port.letters.find("g") for port in signature.operands)
    return [x if axis < 0 else lax.dynamic_index_in_dim(x, own, axis) for x, axis in zip(xs, axes, strict=True)]


def _in_group(local: Local, signature: Signature, xs: Sequence[Array], own: Array, groups: int) -> Sequence[Array]:
    """Serves group `own` alone. The other groups' results are zero."""

    def place(y: Array, axis: int) -> Array:
        return y if axis < 0 else lax.dynamic_update_index_in_dim(jnp.zeros_like(y).repeat(groups, axis), y, own, axis)

    ys = local(signature, _pick_group(signature, xs, own))
    return [place(y, port.letters.find("g")) for y, port in zip(ys, signature.results, strict=True)]


def _plan(signature: Signature, xs: Sequence[Any], mesh: AbstractMesh) -> Plan:
    """Each split letter is sharded as in the first operand that shards it in a way that a kernel can use."""
    sizes, plan, taken = signature.sizes(xs), Plan(), set[str]()
    for port, x in zip(signature.operands, xs, strict=True):
        for c, entry in zip(port.letters, _spec(x, mesh), strict=False):
            axes = tuple(jax.tree.leaves(entry))
            ways = math.prod(mesh.shape[axis] for axis in axes)
            uneven = sizes[c] % (ways * dict(signature.runs).get(c, 1))
            if not axes or c not in signature.split or c in plan or taken & set(axes) or uneven:
                continue
            if c == "h" and "g" in sizes:
                if sizes["g"] % ways == 0:
                    plan["g"] = axes
                elif ways % sizes["g"]:
                    continue  # a shard would hold part of one group and part of another
            plan[c] = axes
            taken.update(axes)
    return plan


def _spec(x: Any, mesh: AbstractMesh) -> Sequence[Any]:
    """The mesh axes of each axis of `x`, major first."""
    if isinstance(x.sharding, NamedSharding):
        return tuple(x.sharding.spec)
    # JAX's own decoding raises when the compiler has spread one mesh axis over two axes, as after a reshape. So see
    # which slices move with one step along each mesh axis. A wrong guess costs a reshard, never a wrong result.
    divisible = (mesh.size,) * x.ndim  # the compiler may split x unevenly, and JAX gives no slices for that
    slices, sizes = list(x.sharding.devices_indices_map(divisible).values()), mesh.axis_sizes
    steps = {a: slices[math.prod(sizes[i + 1 :])] for i, a in enumerate(mesh.axis_names) if sizes[i] > 1}

    def axes(i: int) -> list[str]:
        return sorted((a for a in steps if steps[a][i].start), key=lambda a: -steps[a][i].start)

    return [axes(i) for i in range(x.ndim)]


def _shardings(mesh: AbstractMesh, plan: Plan, ports: Sequence[Port]) -> tuple[NamedSharding, ...]:
    return tuple(NamedSharding(mesh, PartitionSpec(*map(plan.get, port.letters))) for port in ports)
