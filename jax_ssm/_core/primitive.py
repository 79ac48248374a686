"""The primitive behind every op: abstract evaluation, batching, derivatives, dead results and lowering."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla
from jax.sharding import ManualAxisType, use_abstract_mesh
from jax.typing import DTypeLike

from jax_ssm._core import backend, sharding, unmap
from jax_ssm._core.call import Arrays, Call, Implementation, Op, derivative_prefix
from jax_ssm._core.signature import Port, Signature

Operands = Mapping[str, tuple[Array | None, str]]  # name -> the array (None if absent) and its letters
Results = Mapping[str, tuple[DTypeLike, str]]  # name -> the dtype and its letters


def run(
    op: Op,
    operands: Operands,
    results: Results,
    *,
    split: str,
    implementation: Implementation,
    attributes: Mapping[str, Hashable] | None = None,
    sizes: Mapping[str, int] | None = None,
    runs: Mapping[str, int] | None = None,
    shared: Sequence[str] = (),
    residuals: Results | None = None,
    obstacle: str | None = None,
    no_gradient: str | None = None,
    linear: bool = False,
) -> Arrays:
    """Binds an op whose arguments have been checked. `signature.py` explains the letters.

    Args:
      op: What to call.
      operands: The traced arguments. No name starts with "d_".
      results: What to return.
      split: The letters that may be divided among devices.
      implementation: The user's argument, unchecked.
      attributes: The static arguments.
      sizes: The sizes of letters that only results have.
      runs: For a split letter, how many consecutive items must stay on one device.
      shared: The results that are not sums over the split letters that they lack.
      residuals: Further results that `op.cuda` writes for `op.cuda_backward` when the call is differentiated.
      obstacle: Why the kernels cannot serve these shapes, if they cannot.
      no_gradient: Why this call cannot be differentiated and what to do instead, if it cannot.
      linear: Binds the op's derivative, for a `custom_jvp` rule that chooses what the backward pass keeps. The results,
        and the operands whose names do start with "d_", are then tangents.
    """
    xs = {name: x for name, (x, _) in operands.items() if x is not None}
    wide = next((name for name, x in xs.items() if x.dtype == np.float64), None)
    obstacle = f"{wide} is float64" if wide else obstacle
    backend.check_request(op.name, implementation, obstacle)

    def ports(declared: Results) -> tuple[Port, ...]:
        return tuple(
            Port(name, letters, np.dtype(dtype), name in shared) for name, (dtype, letters) in declared.items()
        )

    inputs = tuple(Port(name, operands[name][1], x.dtype) for name, x in xs.items())
    signature = Signature(inputs, ports(results), split, tuple((sizes or {}).items()), tuple((runs or {}).items()))
    saved = () if implementation == "xla" else ports(residuals or {})
    call = Call(op, signature, tuple((attributes or {}).items()), implementation, saved, obstacle, no_gradient)
    call = replace(call, derivatives=("tangent",)) if linear else call

    return dict(zip(results, _bind(call, sharding.vary_alike(list(xs.values()))), strict=True))


def _bind(call: Call, xs: Sequence[Any]) -> list[Array]:
    devices = sharding.request_devices([jax.typeof(x) for x in xs])
    return list(_primitive(call.name).bind(*xs, call=call, devices=devices))


@functools.cache
def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_abstract_eval)
    batching.primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _jvp
    if name.endswith("_tangent"):
        ad.primitive_transposes[primitive] = _transpose
    partial_eval.dce_rules[primitive] = _drop_unused
    mlir.register_lowering(primitive, functools.partial(_lower, False))
    mlir.register_lowering(primitive, functools.partial(_lower, True), platform="cuda")
    return primitive


def _with_ports(call: Call, **changes: Any) -> Call:
    return replace(call, signature=replace(call.signature, **changes))


def _abstract_eval(*xs: ShapedArray, call: Call, devices: Any) -> list[ShapedArray]:
    manual = ManualAxisType(varying=sharding.varying(xs))
    types, shardings = call.signature.result_types(xs).values(), sharding.of_results(call.signature, xs)
    return [
        ShapedArray(y.shape, y.dtype, sharding=s, manual_axis_type=manual)
        for y, s in zip(types, shardings, strict=True)
    ]


def _batch(xs: Sequence[Array], axes: Sequence[int | None], *, call: Call, devices: Any) -> tuple[Any, Any]:
    # Folding into the batch here would reshape sharded axes together, so that waits for the lowering.
    signature = call.signature
    v = chr(ord("A") + len(signature.mapped))
    call = _with_ports(
        replace(call, residuals=tuple(port.prefixed(letters=v) for port in call.residuals)),
        operands=tuple(
            p if a is None else p.prefixed(letters=v) for p, a in zip(signature.operands, axes, strict=True)
        ),
        results=tuple(port.prefixed(letters=v) for port in signature.results),
        split=v + signature.split,
    )
    ys = _bind(call, [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(xs, axes, strict=True)])
    return ys, [0] * len(ys)


def _jvp(xs: Sequence[Array], tangents: Sequence[Any], *, call: Call, devices: Any) -> tuple[Any, Any]:
    """Defers to a tangent primitive, which reverse mode never runs but transposes into the backward one."""
    operands, results = call.signature.operands, call.signature.results
    moving = {p: t for p, t in zip(operands, tangents, strict=True) if type(t) is not ad.Zero and _is_floating(p)}
    if moving and call.no_gradient:
        raise ValueError(f"{call.op.name}: {call.no_gradient}")
    if moving and call.implementation != "xla" and (call.derivatives or set(results) & set(call.residuals)):
        if not call.has_all_derivatives:
            raise TypeError(f'{call.op.name}: higher derivatives need implementation="xla".')
        ys = _bind(call, xs)
        return ys, _or_zeros(_tangents_on_xla(call, xs, tangents), results, ys)

    saved = call.residuals if moving else ()
    ys = _bind(_with_ports(call, results=results + saved), xs)
    # A policy that keeps an op's result must be able to keep these too, or the op would still run again.
    ys, residuals = ys[: len(results)], [checkpoint_name(y, call.op.name) for y in ys[len(results) :]]
    moved = tuple(filter(_is_floating, results)) if moving else ()
    found: dict[Port, Array] = {}
    if moved:
        prefix = derivative_prefix(len(call.derivatives) + 1)
        tangent = _with_ports(
            replace(call, derivatives=(*call.derivatives, "tangent")),
            operands=operands + saved + tuple(port.prefixed(name=prefix) for port in moving),
            results=tuple(port.prefixed(name=prefix) for port in moved),
        )
        found = dict(zip(moved, _bind(tangent, [*xs, *residuals, *moving.values()]), strict=True))
    return ys, _or_zeros(found, results, ys)


def _tangents_on_xla(call: Call, xs: Sequence[Array], tangents: Sequence[Any]) -> dict[Port, Any]:
    """Leaves the residuals out, because no derivative on XLA reads them."""
    saved, operands = {port.name for port in call.residuals}, call.signature.operands
    used = [i for i, port in enumerate(operands) if port.name not in saved]
    results = tuple(port for port in call.signature.results if port.name not in saved)
    if not results:
        return {}
    plain = _with_ports(
        replace(call, implementation="xla", residuals=()), operands=tuple(operands[i] for i in used), results=results
    )
    _, found = _jvp([xs[i] for i in used], [tangents[i] for i in used], call=plain, devices=None)
    return dict(zip(results, found, strict=True))


def _or_zeros(tangents: Mapping[Port, Any], results: Sequence[Port], ys: Sequence[Array]) -> list[Any]:
    return [tangents.get(p, ad.Zero(jax.typeof(y).to_tangent_aval())) for p, y in zip(results, ys, strict=True)]


def _is_floating(port: Port) -> bool:
    return bool(jnp.issubdtype(port.dtype, jnp.floating))


def _transpose(cotangents: Sequence[Any], *xs: Any, call: Call, devices: Any) -> list[Array | None]:
    prefix = derivative_prefix(len(call.derivatives))
    operands = dict(zip(call.signature.operands, xs, strict=True))
    primals = {port: x for port, x in operands.items() if not port.name.startswith(prefix)}
    seeds = {p: ct for p, ct in zip(call.signature.results, cotangents, strict=True) if type(ct) is not ad.Zero}
    if not seeds:
        return [None] * len(xs)
    wanted = tuple(port for port, x in operands.items() if ad.is_undefined_primal(x))
    backward = _with_ports(
        replace(call, derivatives=(*call.derivatives[:-1], "backward")), operands=(*primals, *seeds), results=wanted
    )
    gradients = dict(zip(wanted, _bind(backward, [*primals.values(), *seeds.values()]), strict=True))
    return [sharding.like(gradients[port], x.aval) if port in gradients else None for port, x in operands.items()]


def _drop_unused(used: list[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = others[-1]  # JAX 0.12 passes the live inputs before it
    if not any(used):
        return [False] * len(eqn.invars), None
    call = eqn.params["call"]
    kept = [i for i, is_used in enumerate(used) if is_used]
    call = _with_ports(call, results=tuple(call.signature.results[i] for i in kept))
    return [True] * len(eqn.invars), eqn.replace(
        outvars=[eqn.outvars[i] for i in kept], params=eqn.params | {"call": call}
    )


def _lower(for_gpu: bool, ctx: Any, *values: Any, call: Call, devices: Any) -> Any:
    if "tangent" in call.derivatives and not call.has_all_derivatives:
        raise TypeError(f'{call.op.name}: forward-mode derivatives need implementation="xla".')
    sizes = call.signature.sizes(ctx.avals_in)
    # Without tokens there is at most a state to hand on, so the kernels need not know of empty axes.
    empty = any(sizes.get(letter) == 0 for letter in call.signature.split + "bts")
    kernels = call.kernels if call.kernels and backend.use_kernels(call, for_gpu) and not empty else None

    def local(signature: Signature, xs: Sequence[Array]) -> Sequence[Array]:
        own = call
        if call.op.communicates:
            own = replace(call, attributes=(*call.attributes, ("plan", signature.plan)))
        if kernels is None:
            return unmap.vectorized(own.on_xla, signature, xs)
        return unmap.folded(lambda wanted, xs: kernels(wanted, **xs, **dict(own.attributes)), signature, xs)

    whole = sharding.distributed(local, call, ctx.avals_in, on_auto_axes=devices is not None)
    # Abstract evaluation has settled what varies. Forgetting it here spares the implementations from knowing of it.
    avals = [x.update(manual_axis_type=ManualAxisType()) for x in ctx.avals_in]
    with use_abstract_mesh(sharding.mesh_of(ctx.avals_in)):
        return mlir.lower_fun(whole)(ctx.replace(avals_in=avals), *values)
