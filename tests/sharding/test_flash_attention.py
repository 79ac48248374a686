"""`attention` shards on batch and heads without a gather, and on time by gathering keys and values."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ssm
from tests.flash_attention.calls import ids, operands
from tests.support.accuracy import LIMITS, assert_close, in_float64
from tests.support.meshes import cpu_mesh, place, run, training

T = 24
LAYOUTS = {
    "plain": {},
    "lengths": {"lengths": np.int32([T, 7])},
    "segment_ids": {"segment_ids": ids([(0, 5), (-1, 8), (0, 2), (1, 6), (0, 3)], [(-1, 2), (4, 20), (-1, 2)])},
}


def trained(op, **static):
    return lambda xs, layout: training(lambda xs: op(**xs, **layout, **static))(xs)


def expected(xs, layout, **static):
    return in_float64(trained(jax_ssm.reference.attention, **static), xs, layout)


def specs_of(layout, rows, time=None):
    return {name: P(rows, time) if x.ndim == 2 else P(rows) for name, x in layout.items()}


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(("g", "kind"), [(4, "plain"), (4, "segment_ids"), (2, "lengths")])
def test_batch_and_heads(mode, g, kind):
    layout, mesh = LAYOUTS[kind], cpu_mesh(mode, data=2, model=4)
    xs, groups = operands(2, T, 8, g, 8, "float32", **layout), P("data", None, "model" if g == 4 else None)
    specs = {"q": P("data", None, "model"), "k": groups, "v": groups}, specs_of(layout, "data")
    with jax.set_mesh(mesh):
        got, found = run(trained(jax_ssm.attention, window=9), *place(mesh, (xs, layout), specs))
    assert_close(got, expected(xs, layout, window=9), 1e-5)
    assert found == ([] if g == 4 else [("all-reduce", xs["k"].size // 2)] * 2)


def split_in_time(mode, xs, layout, **static):
    """The output and gradients with time split four ways, and the program's collectives."""
    mesh, time = cpu_mesh(mode.replace("manual", "explicit"), data=2, time=4), P("data", "time")

    def manual(**arguments):
        op = functools.partial(jax_ssm.attention, time_axis_name="time", **static)
        return jax.shard_map(lambda arguments: op(**arguments), out_specs=time)(arguments)

    with jax.set_mesh(mesh):
        placed = place(mesh, (xs, layout), (dict.fromkeys(xs, time), specs_of(layout, "data", "time")))
        return run(trained(manual) if mode == "manual" else trained(jax_ssm.attention, **static), *placed)


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
@pytest.mark.parametrize(
    ("kind", "static"), [("plain", {}), ("lengths", {"causal": False}), ("segment_ids", {"window": 4})]
)
def test_time(mode, kind, static):
    layout = LAYOUTS[kind]
    xs = operands(2, T, 4, 1, 8, "float32", **layout)
    got, found = split_in_time(mode, xs, layout, **static)
    assert_close(got, expected(xs, layout, **static), 1e-5)
    assert got[0].sharding.shard_shape(got[0].shape) == (1, T // 4, 4, 8)
    assert max(collective.size for collective in found) <= xs["k"].size // 2  # the queries stay where they are


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_time_with_offsets(mode):
    layout, mesh = {"offsets": np.int32([1, 8, 22])}, cpu_mesh(mode, time=4)
    xs = operands(1, T, 2, 1, 8, "float32", **layout)
    with jax.set_mesh(mesh):
        got, _ = run(trained(jax_ssm.attention), place(mesh, xs, dict.fromkeys(xs, P(None, "time"))), layout)
    assert_close(got, expected(xs, layout), 1e-5)


@pytest.mark.hopper
@pytest.mark.parametrize("causal", [True, False])
def test_the_kernels_on_shards_of_time(cuda, causal):
    """`vmap` stands in for the mesh, so that one device can run it. The shards' borders lie inside tiles."""
    layout = {"segment_ids": ids([(0, 20), (-1, 4), (1, 110), (-1, 3), (1, 9), (2, 4)])}
    xs = operands(1, 150, 1, **layout)

    def on_shards(**arguments):
        op = functools.partial(jax_ssm.attention, causal=causal, time_axis_name="time", implementation=cuda)
        shards = {name: x.reshape(1, 3, 50, *x.shape[2:]) for name, x in arguments.items()}
        return jax.vmap(lambda xs: op(**xs), 1, 1, axis_name="time")(shards).reshape(xs["q"].shape)

    got = jax.jit(trained(on_shards))(xs, layout)
    assert_close(got, expected(xs, layout, causal=causal), 2 * LIMITS["bfloat16"][1])  # of a rounded cotangent


@pytest.mark.parametrize("g", [2, 1])
def test_the_cuda_lowering_holds_calls_at_shard_shapes(g, cuda_calls):
    mesh, groups = cpu_mesh("explicit", data=2, time=2, model=2), P("data", "time", "model" if g == 2 else None)
    with jax.set_mesh(mesh):
        xs = place(mesh, operands(2, T, 4, g), {"q": P("data", "time", "model"), "k": groups, "v": groups})
        calls = cuda_calls(trained(jax_ssm.attention), xs, {})
    assert calls
    assert all(f"tensor<1x{T // 2}x2x16xbf16>, tensor<1x{T}x1x16xbf16>" in call for call in calls)
