"""The primitive's rules for meshes."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from tests.core import toy
from tests.support.accuracy import assert_close
from tests.support.meshes import cpu_mesh, place, run, training

pytestmark = pytest.mark.usefixtures("launches")

BOTH_MODES = pytest.mark.parametrize("mode", ["auto", "explicit"])
HEADS = P("data", None, "model")


def specs(group=None):
    return HEADS, P("model"), P("data", None, group)


def check(mesh, f, reference, operands, specs):
    """Compares values and gradients, and returns the kinds of collectives."""
    want = jax.jit(training(lambda xs: reference(*xs)))(operands)
    with jax.set_mesh(mesh):
        got, found = run(training(lambda xs: f(*xs)), place(mesh, operands, specs))
    assert_close(got, want, 1e-5)
    return {kind for kind, _ in found}


def shapes_of(launches):
    return {(kernel, shape) for kernel, shape, _ in launches}


@pytest.mark.parametrize(("ways", "groups"), [(2, 1), (2, 4), (4, 2)])
@pytest.mark.parametrize("mode", ["auto", "explicit", "mixed", "manual"])
def test_each_device_serves_its_share(mode, ways, groups, launches):
    mesh = cpu_mesh("explicit" if mode == "manual" else mode, data=2, model=ways)
    in_specs = specs(None if groups % ways else "model")

    def shard(x, a, B):
        if 1 < groups < ways:  # inside shard_map groups are local, so the caller picks each shard's
            B = lax.dynamic_index_in_dim(B, lax.axis_index("model") * groups // ways, 2)
        return toy.gate(x, a, B)

    manual = jax.shard_map(shard, mesh=mesh, in_specs=in_specs, out_specs=(HEADS, P("data", "model")))
    assert check(mesh, manual if mode == "manual" else toy.gate, toy.plain, toy.operands(groups), in_specs) == {
        "all-reduce"
    }
    assert {("forward", (2, 6, 8 // ways)), ("backward", (2, 6, 8 // ways))} <= shapes_of(launches)


@pytest.mark.parametrize(("ways", "groups"), [(2, 1), (2, 2), (4, 2)])
@BOTH_MODES
def test_a_shared_result_is_not_summed(mode, ways, groups, launches):
    mesh, group = cpu_mesh(mode, data=2, model=ways), P("data", None, None if groups % ways else "model")
    operands = toy.random((4, 6, 8), (4, 6, groups), (4, 6, groups))
    assert check(mesh, toy.append, toy.plain_append, operands, (HEADS, group, group)) <= {"all-reduce"}
    assert ("append", (2, 6, 8 // ways), (2, 6, groups if groups % ways else groups // ways)) in launches
    with jax.set_mesh(mesh):
        assert run(toy.append, *place(mesh, operands, (HEADS, group, group)))[1] == []


@BOTH_MODES
@pytest.mark.parametrize("ambient", [jax.set_mesh, contextlib.nullcontext])
def test_eager(mode, ambient):
    mesh, operands = cpu_mesh(mode, data=2, model=2), toy.operands()
    with ambient(mesh):
        got = toy.gate(*place(mesh, operands, specs()))
    assert got[0].sharding.shard_shape(got[0].shape) == (2, 6, 4)
    assert_close(got, toy.plain(*operands), 1e-5)


@BOTH_MODES
def test_a_sharded_vmap_of_remat_in_a_scan(mode, launches):
    def model(f):
        def layers(x, a, B):
            return lax.scan(lambda x, a: jax.checkpoint(f)(x, a, B), x, jnp.stack([a, -a]))

        return jax.vmap(layers, (0, None, 0))

    mapped, operands = P("data", None, None, "model"), toy.operands(lead=[(2,), (), (2,)])
    mesh = cpu_mesh(mode, data=2, model=2)
    assert check(mesh, model(toy.gate), model(toy.plain), operands, (mapped, P("model"), mapped)) == {"all-reduce"}
    assert ("backward", (4, 6, 4)) in shapes_of(launches)


@pytest.mark.parametrize(
    ("groups", "heads", "in_specs"),
    [
        (2, 8, (P(None, "data", "model"), P(), P(None, "data"))),
        (3, 6, specs()),
        (2, 8, (P("data"), P("data"), P("model"))),
        (2, 8, (P(None, None, ("model", "data")), P(("data", "model")), P())),
        (2, 8, (P(), P(), P(None, None, "model"))),
    ],
    ids=["an unsplit letter", "groups straddle shards", "operands disagree", "two axes in two orders", "groups alone"],
)
@BOTH_MODES
def test_an_awkward_layout_is_still_right(mode, groups, heads, in_specs):
    check(cpu_mesh(mode, data=2, model=2), toy.gate, toy.plain, toy.operands(groups, heads), in_specs)


@BOTH_MODES
def test_shard_map_over_some_axes(mode, launches):
    mesh, data = cpu_mesh(mode, data=2, model=2), P("data")
    f = jax.shard_map(toy.gate, mesh=mesh, in_specs=(data, P(), data), out_specs=data, axis_names={"data"})
    check(mesh, f, toy.plain, toy.operands(), specs("model"))
    assert ("backward", (2, 6, 4 if mode == "explicit" else 8)) in shapes_of(launches)  # an Auto axis is gathered


@BOTH_MODES
def test_operands_that_are_not_placed(mode):
    operands = toy.operands()
    with jax.set_mesh(cpu_mesh(mode, data=2, model=2)):
        got = jax.jit(toy.gate)(*operands)
    assert_close(got, toy.plain(*operands), 1e-5)


def test_an_auto_axis_spread_over_two_axes_of_an_operand():
    """A projection that is sharded four ways and reshaped has a layout that no PartitionSpec describes."""

    def model(f):
        return lambda x, a, B: f(x.reshape(4, 6, 8), a, B)

    operands = toy.random((4, 48), (8,), (4, 6, 2))
    check(cpu_mesh("auto", model=4), model(toy.gate), model(toy.plain), operands, (P(None, "model"), P(), P()))
