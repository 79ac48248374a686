"""The recurrent layers under data, tensor and context parallelism, and FSDP."""

import functools
import re

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jax_ssm.nn import Attention, GatedDeltaNet, Mamba, Mamba2, Mamba3, MeshAxes
from tests.support.accuracy import assert_close, normal
from tests.support.layers import randomized
from tests.support.meshes import collectives, cpu_mesh, place, run, training

B, T, WIDTH = 2, 20, 24
LAYERS = {
    "Mamba": functools.partial(Mamba, WIDTH, state_size=3, dt_rank=1),
    "Mamba2": functools.partial(Mamba2, WIDTH, state_size=5, head_dim=6),
    "Mamba2, 2 groups": functools.partial(Mamba2, WIDTH, state_size=5, head_dim=6, num_groups=2),
    "Mamba2, 4 groups": functools.partial(Mamba2, WIDTH, state_size=5, head_dim=6, num_groups=4),
    "Mamba3": functools.partial(Mamba3, WIDTH, state_size=4, head_dim=6, rank=2),
    "Mamba3, 2 groups": functools.partial(Mamba3, WIDTH, state_size=4, head_dim=6, num_groups=2),
    "GatedDeltaNet": functools.partial(GatedDeltaNet, WIDTH, num_heads=8, num_key_heads=2, head_dim=6, key_dim=5),
}
X = normal(np.random.default_rng(0), (B, T, WIDTH))
IDS = np.array([[0] * 7 + [1] * 13, [-1] * 3 + [2] * 7 + [3] * 8 + [-1] * 2], np.int32)
BOTH_MODES = pytest.mark.parametrize("mode", ["auto", "explicit"])


@functools.cache
def whole(name):
    return randomized(lambda: LAYERS[name](rngs=nnx.Rngs(0)))


def sharded(name, mesh, **axes):
    """The same weights, laid out as the layer's metadata says."""
    with jax.set_mesh(mesh):
        graph, abstract = nnx.split(nnx.eval_shape(lambda: LAYERS[name](mesh_axes=MeshAxes(**axes), rngs=nnx.Rngs(0))))
        specs, tree = jax.tree.flatten(nnx.get_partition_spec(abstract))
    return nnx.merge(graph, tree.unflatten(place(mesh, jax.tree.leaves(whole(name)), specs)))


def train(layer, x, ids):
    y, gradients = training(lambda xs: xs[0](xs[1], segment_ids=ids))((layer, x))
    return y, jax.tree.leaves(gradients)


@functools.cache
def outputs(name):
    return jax.device_get(jax.jit(lambda layer: layer(X, segment_ids=IDS))(whole(name)))


@functools.cache
def trained(name):
    return jax.device_get(jax.jit(train)(whole(name), X, IDS))


@BOTH_MODES
@pytest.mark.parametrize(
    ("name", "further"),
    [
        ("Mamba", [T * (1 + 2 * 3)]),
        ("Mamba2", [T]),
        ("Mamba2, 2 groups", [T * 2]),
        ("Mamba2, 4 groups", []),
        ("Mamba3", []),
        ("GatedDeltaNet", []),
    ],
)
def test_tensor_parallelism_needs_one_all_reduce_of_activations(name, further, mode):
    """Beside it are Mamba's dt, B and C, and a scalar for each token and norm group that spans shards."""
    mesh = cpu_mesh(mode, data=2, model=4)
    layer, x = sharded(name, mesh, tensor="model"), place(mesh, X, P("data"))
    with jax.set_mesh(mesh):
        y, found = run(lambda layer, x: layer(x, segment_ids=IDS), layer, x)
    assert found == [("all-reduce", size) for size in [*further, T * WIDTH]]
    assert_close(y, outputs(name), 1e-5)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("Mamba2", "auto"),
        ("Mamba2, 2 groups", "explicit"),
        ("GatedDeltaNet", "explicit"),
    ],
)
def test_training_with_fsdp_gathers_only_weights(name, mode):
    mesh = cpu_mesh(mode, data=2, model=4)
    layer = sharded(name, mesh, fsdp="data", tensor="model")
    with jax.set_mesh(mesh):
        got, found = run(train, layer, *place(mesh, (X, IDS), (P("data"), P("data"))))
    assert_close(got, trained(name), 1e-4)
    weights = jax.tree.leaves(layer)
    assert {kind for kind, _ in found} <= {"all-reduce", "all-gather", "reduce-scatter"}
    assert {size for kind, size in found if kind == "all-gather"} <= {2 * w.addressable_data(0).size for w in weights}
    assert all(w.sharding.is_equivalent_to(g.sharding, w.ndim) for w, g in zip(weights, got[1], strict=False))


def test_time_axis_name():
    name, mesh, tokens = "Mamba", cpu_mesh("auto", time=4), P(None, "time")

    def shard(layer, x, ids):
        return layer(x, segment_ids=ids, time_axis_name="time")

    split = jax.shard_map(shard, mesh=mesh, in_specs=(P(), tokens, tokens), out_specs=tokens)
    assert_close(jax.jit(split)(whole(name), X, IDS), outputs(name), 1e-5)


@pytest.mark.parametrize("name", ["Mamba", "Mamba2", "Mamba3", "GatedDeltaNet"])
def test_data_tensor_and_time_on_an_explicit_mesh(name):
    mesh, tokens = cpu_mesh("explicit", data=2, time=2, model=2), P("data", "time")
    layer = sharded(name, mesh, tensor="model")
    with jax.set_mesh(mesh):
        got, found = run(train, layer, *place(mesh, (X, IDS), (tokens, tokens)))
    assert_close(got, trained(name), 1e-4)
    assert {size for kind, size in found if kind in ("all-gather", "all-to-all")} == {2}  # an id from each shard


def test_the_cuda_lowering_holds_calls_at_shard_shapes(cuda_calls):
    mesh, tokens = cpu_mesh("explicit", data=2, time=2, model=2), P("data", "time")
    layer = sharded("Mamba2, 2 groups", mesh, fsdp="data", tensor="model")
    with jax.set_mesh(mesh):
        calls = cuda_calls(train, layer, *place(mesh, (X.repeat(2, 1), IDS.repeat(2, 1)), (tokens, tokens)))
    assert {re.search(r"@jax_ssm_(\w+)", call)[1] for call in calls} == {
        f"{op}_{direction}" for op in ("conv", "ssd", "gated_norm") for direction in ("forward", "backward")
    }
    # The first operand is one row's half of the tokens, with half of x (24 channels, or 4 heads) or of B or C.
    shapes = {re.search(r": \(tensor<(\w+)xf32>", call)[1] for call in calls}
    assert shapes <= {"1x20x24", "1x20x5", "1x20x4x6", "1x20x4x8", "1x20x1x24"}


@pytest.mark.parametrize("name", ["Mamba2", "Mamba3"])
def test_extend_with_time_axis_name_continues_a_state(name):
    mesh, layer, lengths = cpu_mesh("auto", time=2), whole(name), np.array([17, 4], np.int32)
    state = jax.tree.map(lambda x: normal(np.random.default_rng(1), x.shape), layer.init_state(B))
    extend = functools.partial(layer.extend, lengths=lengths, reverse=True)
    specs = P(None, "time"), P()
    split = jax.shard_map(functools.partial(extend, time_axis_name="time"), mesh=mesh, in_specs=specs, out_specs=specs)
    assert_close(jax.jit(split)(X, state), jax.jit(extend)(X, state), 1e-5)


@BOTH_MODES
@pytest.mark.parametrize(
    ("name", "t"),
    [("Mamba2", 1), ("Mamba2, 2 groups", T), ("Mamba3, 2 groups", T), ("Mamba3", 1), ("GatedDeltaNet", 1)],
)
def test_a_pool_stays_on_its_shards(name, t, mode):
    mesh, slots = cpu_mesh(mode, model=4), np.array([200, 3], np.int32)

    def step(layer, pool):
        return layer.extend(X[:, :t], pool, slots=slots)

    alone = functools.partial(jax.jit(step), whole(name))
    _, pool = alone(whole(name).init_state(1024))
    want, layer = jax.device_get(alone(pool)), sharded(name, mesh, tensor="model")
    with jax.set_mesh(mesh):
        pool = jax.device_put(pool, jax.tree.map(lambda x: x.sharding, layer.init_state(1024)))
        compiled = jax.jit(step, donate_argnums=1).lower(layer, pool).compile()
    memory, size = compiled.memory_analysis(), sum(x.nbytes for x in pool) / 4
    assert memory.alias_size_in_bytes == size
    assert memory.temp_size_in_bytes < pool.conv.nbytes / 4
    assert [kind for kind, _ in collectives(compiled)] == ["all-reduce"] * (2 if name.startswith("Mamba2") else 1)
    assert_close(compiled(layer, pool), want, 1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (functools.partial(Mamba2, num_heads=6), "Mamba2: 4 tensor shards do not divide its 6 heads"),
        (functools.partial(Mamba2, num_heads=12, num_groups=3), "Mamba2: 4 tensor shards cut across its 3 groups"),
        (functools.partial(Attention, num_heads=12, num_kv_heads=6), "Attention: 4 tensor shards cut across its 6"),
    ],
)
def test_shards_that_fit_neither_heads_nor_groups_are_refused(build, message):
    with jax.set_mesh(cpu_mesh("auto", model=4)), pytest.raises(ValueError, match=message):
        build(96, mesh_axes=MeshAxes(tensor="model"), rngs=nnx.Rngs(0))
