"""`nn.Experts` under data, tensor and context parallelism, and FSDP."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jax_ssm.nn import Experts, MeshAxes
from tests.experts.calls import trained
from tests.experts.reference import KINDS, abstract, build
from tests.support.accuracy import assert_close, normal
from tests.support.meshes import cpu_mesh, place, run

B, T, WIDTH = 4, 6, 32
KEYWORDS = KINDS["qwen"] | {"selection_bias": True}
X = normal(np.random.default_rng(0), (B, T, WIDTH))
IDS = np.where(np.random.default_rng(0).random((B, T)) < 0.2, -1, 0).astype(np.int32)
ARGUMENTS = X, IDS, (X[::-1], np.float32(3))


@functools.cache
def whole():
    return jax.device_get(trained(build(**KEYWORDS), *ARGUMENTS))


def sharded(mesh, **axes):
    with jax.set_mesh(mesh):
        graph, state = nnx.split(abstract(**KEYWORDS, mesh_axes=MeshAxes(**axes)))
        specs, tree = jax.tree.flatten(nnx.get_partition_spec(state))
    return nnx.merge(graph, tree.unflatten(place(mesh, jax.tree.leaves(build(**KEYWORDS)), specs)))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_training_with_fsdp_and_tensor_parallelism(mode, served):
    want, mesh = whole(), cpu_mesh(mode, data=2, model=4)
    served.clear()
    layer = sharded(mesh, fsdp="data", tensor="model")
    with jax.set_mesh(mesh):
        got, found = run(trained, layer, *place(mesh, ARGUMENTS, (P("data"), P("data"), (P("data"), P()))))
    assert_close(got, want, 1e-4)
    assert max(each.size for each in found) <= layer.routed.in_kernel.size // 4
    rows = B // 2 * T * 3
    products = {(each.shapes["x"], each.shapes["weights"]) for each in served if each.op == "grouped_matmul"}
    assert products == {((rows, WIDTH), (16, WIDTH, 12)), ((rows, 6), (16, 6, WIDTH))}
    for gradient, parameter in zip(got[1], jax.tree.leaves(layer), strict=False):
        assert gradient.sharding.is_equivalent_to(parameter.sharding, gradient.ndim)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_tensor_parallelism_exchanges_only_outputs(mode):
    mesh = cpu_mesh(mode, data=2, model=4)
    layer, x = sharded(mesh, tensor="model"), place(mesh, X, P("data"))
    with jax.set_mesh(mesh):
        y, found = run(lambda layer, x: layer(x, segment_ids=IDS), layer, x)
    assert set(found) == {("all-reduce", X.size // 2)}
    assert_close(y, whole()[0][0], 1e-5)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_a_layer_without_mesh_axes_moves_no_token(mode):
    mesh = cpu_mesh(mode, data=4, time=2)
    y, found = run(lambda layer, x: layer(x, segment_ids=IDS), build(**KEYWORDS), place(mesh, X, P("data", "time")))
    assert not found
    assert_close(y, whole()[0][0], 1e-5)


@pytest.mark.parametrize("manual", [{"time"}, {"time", "model"}])
def test_inside_a_shard_map(manual):
    mesh, spec = cpu_mesh("explicit", time=2, model=2), P(None, "time")
    layer = build(**KEYWORDS) if "model" in manual else sharded(mesh, tensor="model")

    def loss(layer, x):
        return (jax.shard_map(Experts.__call__, out_specs=spec, axis_names=manual)(layer, x) ** 2).sum()

    want = jax.jit(jax.grad(lambda layer, x: (layer(x) ** 2).sum(), (0, 1)))(build(**KEYWORDS), X)
    with jax.set_mesh(mesh):
        got = jax.jit(jax.grad(loss, (0, 1)))(layer, place(mesh, X, spec))
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), 1e-4)


def test_tensor_shards_must_divide_an_expert():
    with (
        jax.set_mesh(cpu_mesh("auto", model=4)),
        pytest.raises(ValueError, match="do not divide its 6 hidden_features"),
    ):
        abstract(hidden_features=6, mesh_axes=MeshAxes(tensor="model"))
