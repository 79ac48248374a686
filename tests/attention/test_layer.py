"""`nn.Attention`: whole sequences, its cache, and meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jax_ssm import KVCache, Rope, reference
from jax_ssm.nn import Attention, MeshAxes
from tests.support.accuracy import LIMITS, assert_close, normal
from tests.support.layers import randomized
from tests.support.meshes import cpu_mesh, place, run

IDS = np.int32([[-1, 0, 0, -1, 0, 3, 3, 3, 0, 0, 0, -1], [5] * 12])


def build(**options):
    rope = Rope(8, frequencies=np.float32([1, 0.5, 0.1, 0.01]))
    options = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 16, "rope": rope, "use_bias": True} | options
    return Attention(24, **options, rngs=nnx.Rngs(0))


def inputs(b, t, dtype="float32"):
    return normal(np.random.default_rng(0), (b, t, 24), dtype, 3)


def by_reference(layer, x):
    b, t, _ = x.shape
    q, k, v = ((x @ p.kernel[...] + p.bias[None, None]).reshape(b, t, -1, 16) for p in map(layer.in_proj.get, "qkv"))
    cache = KVCache.zeros(b, t, 2, 16, jnp.float32)
    out = reference.decode_attention(q, k, v, cache, rope=layer.rope, window=layer.window)[0]
    return out.reshape(b, t, -1) @ layer.out_proj.kernel[...] + layer.out_proj.bias[None, None]


def trained(f):
    """(layer, x, ...) -> `y`, and the gradients of its square for the parameters and `x`."""

    def both(layer, x, *rest):
        graph, parameters, others = nnx.split(layer, nnx.Param, ...)
        y, pull = jax.vjp(lambda parameters, x: f(nnx.merge(graph, parameters, others), x, *rest), parameters, x)
        of_parameters, of_x = pull(y)
        return y, of_x, [w for w in jax.tree.leaves(of_parameters) if w.ndim == 2]

    return both


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.anywhere
def test_equals_the_reference():
    layer, x = build(window=100), inputs(1, 150)
    assert_close(jax.jit(trained(Attention.__call__))(layer, x), jax.jit(trained(by_reference))(layer, x), 2e-5)


def test_any_split_equals_the_whole(implementation):
    layer, x = build(window=9, implementation=implementation), inputs(2, 12)
    lengths = np.int32([12, 7])
    x[1, 7:] = np.nan

    @jax.jit
    def in_parts(layer, x):
        first, cache = layer.extend(x[:, :11], layer.init_state(2, 16), lengths=lengths)
        second, cache = layer.extend(x[:, 11:], cache, lengths=lengths - 11)
        return jnp.concatenate([first, second], axis=1), cache.lengths, layer(x, lengths=lengths)

    y, held, whole = in_parts(layer, x)
    assert held.tolist() == [12, 7]
    assert not y[1, 7:].any()
    assert_close(y, whole, 1e-5)


def test_packed_requests_and_a_reset(implementation):
    layer, x = build(implementation=implementation), inputs(2, 9)
    packed = np.concatenate([x[0, 6:7], x[1], np.full((1, 24), np.nan, "float32")])[None]

    @jax.jit
    def in_parts(layer, x):
        _, cache = layer.extend(x[:, :6].at[1].set(jnp.nan), layer.init_state(2, 16))
        y, cache = layer.extend(packed, cache, offsets=np.int32([0, 1, 10]), reset=np.array([False, True]))
        return y[0], cache.lengths, layer(x)

    y, held, whole = in_parts(layer, x)
    assert held.tolist() == [7, 9]
    assert_close(y, np.concatenate([whole[0, 6:7], whole[1], np.zeros((1, 24), "float32")]), 1e-5)
    with pytest.raises(ValueError, match=r"^Attention: reset has shape \(3,\)"):
        jax.eval_shape(lambda: layer.extend(x, layer.init_state(2, 16), reset=np.ones(3, bool)))


@pytest.mark.parametrize("capacity", [8, 9])
def test_a_cache_with_room_for_the_window_never_runs_out(capacity, implementation):
    layer, x = build(window=8, implementation=implementation), inputs(2, 21)

    @jax.jit
    def in_parts(layer, x):
        first, cache = layer.extend(x[:, :20], layer.init_state(2, capacity))
        return jnp.concatenate([first, layer.extend(x[:, 20:], cache)[0]], axis=1), layer(x)

    assert_close(*in_parts(layer, x), 1e-5)


@pytest.mark.parametrize(("qk_norm", "output_gate", "centered"), [("head", "feature", True), ("all", "head", False)])
def test_the_norm_and_the_gate(qk_norm, output_gate, centered):
    options = {"qk_norm": qk_norm, "epsilon": 0.5, "zero_centered_norm": centered, "output_gate": output_gate}
    layer, x = randomized(lambda: build(**options, use_bias=False)), inputs(2, 6)
    q, k, v, gate = (x @ np.asarray(layer.in_proj[name].kernel[...]) for name in ("q", "k", "v", "gate"))

    def normalized(y, name):
        scale = centered + np.asarray(layer.norm[name].scale[...])
        assert len(scale) == (16 if qk_norm == "head" else y.shape[-1])
        y = y.reshape(2, 6, -1, len(scale))
        return (y / np.sqrt((y * y).mean(-1, keepdims=True) + 0.5) * scale).reshape(2, 6, -1, 16)

    operands = normalized(q, "q"), normalized(k, "k"), v.reshape(2, 6, 2, 16), KVCache.zeros(2, 6, 2, 16, jnp.float32)
    out = np.asarray(jax.jit(reference.decode_attention)(*operands, rope=layer.rope)[0])
    assert gate.shape[-1] == (4 if output_gate == "head" else 64)
    want = (out / (1 + np.exp(-gate.reshape(2, 6, 4, -1)))).reshape(2, 6, 64) @ np.asarray(layer.out_proj.kernel[...])
    got = jax.jit(lambda layer: (layer(x), layer.extend(x, layer.init_state(2, 6))[0]))(layer)
    assert_close(got, (want, want), 1e-5)


def test_the_initializers():
    def kernels(**options):
        layer = build(**options, use_bias=False, output_gate="head")
        return [np.unique(p.kernel[...]).tolist() for p in (*layer.in_proj.values(), layer.out_proj)]

    assert kernels(kernel_init=nnx.initializers.ones) == [[1]] * 5
    assert kernels(kernel_init=nnx.initializers.ones, out_kernel_init=nnx.initializers.zeros) == [[1]] * 4 + [[0]]


def test_packed_equals_separate():
    layer, x = build(), inputs(2, 12)
    x[IDS < 0] = np.nan
    y, *gradients = jax.jit(trained(lambda layer, x: layer(x, segment_ids=IDS)))(layer, x)
    documents = np.array([[1, 2, 4], [5, 6, 7], [8, 9, 10]])
    assert_close(np.asarray(y)[0, documents], jax.jit(Attention.__call__)(layer, x[0, documents]), 1e-5)
    assert not np.asarray(y)[IDS < 0].any()
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))


def test_offsets_equal_separate_calls():
    layer, x = build(rope=Rope(8, cos=np.eye(5, 4, dtype="float32"), sin=np.ones((5, 4), "float32"))), inputs(1, 12)
    x[0, [0, 11]] = np.nan
    y = np.asarray(jax.jit(Attention.__call__)(layer, x, offsets=np.int32([1, 6, 6, 11])))
    assert_close(y[0, 1:11].reshape(2, 5, -1), jax.jit(Attention.__call__)(layer, x[0, 1:11].reshape(2, 5, -1)), 1e-5)
    assert np.isfinite(y).all()  # a position past the table would give NaN
    assert not y[0, [0, 11]].any()


def test_a_layer_that_is_not_causal():
    layer, x = build(causal=False, rope=None, window=3), inputs(1, 7)
    y, mirrored = jax.jit(lambda layer, x: (layer(x), layer(x[:, ::-1])[:, ::-1]))(layer, x)
    assert_close(y, mirrored, 1e-5)
    for refused in (lambda: layer.init_state(1, 8), lambda: layer.extend(x, KVCache.zeros(1, 8, 2, 16))):
        with pytest.raises(ValueError, match=r"^Attention: causal is False"):
            jax.eval_shape(refused)


@pytest.mark.parametrize(("mode", "tensor"), [("auto", 4), ("explicit", 2), ("explicit", 4)])
def test_tensor_parallelism_needs_one_all_reduce(mode, tensor):
    def whole(layer, x, ids):
        return layer(x, segment_ids=ids)

    x, mesh = inputs(2, 12), cpu_mesh(mode, data=2, model=tensor)
    want = jax.jit(trained(whole))(build(), x, IDS)
    with jax.set_mesh(mesh):
        layer = build(mesh_axes=MeshAxes(tensor="model"))
        x, ids = place(mesh, (x, IDS), (P("data"), P("data")))
        got, exchanged = run(trained(whole), layer, x, ids)
        assert_close(got, want, 1e-5)
        assert {c.kind for c in exchanged} <= {"all-reduce", "all-gather"}
        assert run(whole, layer, x, ids)[1] == [("all-reduce", 12 * 24)]
        (y, _), exchanged = run(lambda layer, x: layer.extend(x, layer.init_state(2, 12)), layer, x)
        assert exchanged == [("all-reduce", 12 * 24)]
        assert_close(np.asarray(y)[1], want[0][1], 1e-5)


@pytest.mark.parametrize("option", [{"segment_ids": IDS}, {"lengths": np.int32([5, 12])}], ids=lambda o: next(iter(o)))
@pytest.mark.parametrize("mode", ["manual", "explicit", "auto"])
def test_time_can_be_split(mode, option):
    ((name, value),) = option.items()
    x, mesh, time = inputs(2, 12), cpu_mesh(mode.replace("manual", "explicit"), time=4), P(None, "time")
    specs = (time, time if name == "segment_ids" else P())

    def whole(layer, x, value, **axis):
        return layer(x, **{name: value}, **axis)

    def manual(layer, x, value):
        return jax.shard_map(lambda *xs: whole(*xs, time_axis_name="time"), out_specs=time)(layer, x, value)

    want = jax.jit(trained(whole))(build(window=5), x, value)
    with jax.set_mesh(mesh):
        got = jax.jit(trained(manual if mode == "manual" else whole))(build(window=5), *place(mesh, (x, value), specs))
    assert got[0].sharding.spec[1] == "time"
    assert_close(got, want, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["plain", "window", "packed", "explicit", "manual"])
def test_the_kernels_serve_16_bit_training(mode):
    x = inputs(2, 128, "bfloat16")
    ids = np.int32([[-1] * 3 + [0] * 50 + [1] * 70 + [-1] * 5, [2] * 128]) if mode in ("packed", "manual") else None
    mesh, window = jax.make_mesh((1,), ("one",), (jax.sharding.AxisType.Explicit,)), 40 if mode == "window" else None

    def whole(layer, x):
        if mode == "manual":
            shard = jax.shard_map(
                lambda layer, x: layer(x, segment_ids=ids, time_axis_name="one"),
                mesh=mesh,
                in_specs=(P(), P(None, "one")),
                out_specs=P(None, "one"),
            )
            return shard(layer, jax.sharding.reshard(x, P(None, "one")))
        return layer(x, segment_ids=ids)

    want = jax.jit(trained(lambda layer, x: layer(x, segment_ids=ids)))(build(window=window), np.float32(x))
    with jax.set_mesh(mesh if mode in ("explicit", "manual") else None):
        layer = build(window=window, dtype=jnp.bfloat16)
        compiled = jax.jit(trained(whole)).lower(layer, x).compile()
        assert all(f"jax_ssm_flash_attention_{name}" in compiled.as_text() for name in ("forward", "backward"))
        assert_close(compiled(layer, x), want, 3 * LIMITS["bfloat16"][1])  # three products in a row, each rounded


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_kv_heads": 3}, "num_kv_heads has 3 groups, which does not divide the 4 heads"),
        ({"num_heads": 5, "head_dim": None}, "num_heads is 5, which does not divide in_features"),
        ({"rope": Rope(32)}, "rope.dim is 32"),
        ({"window": 0}, "window is 0"),
        ({"qk_norm": True}, "qk_norm is True"),
        ({"output_gate": "heads"}, "output_gate is 'heads'"),
        ({"qk_norm": "head", "epsilon": -1e-6}, "epsilon is -1e-06"),
    ],
)
def test_bad_sizes_are_refused(options, message):
    with pytest.raises(ValueError, match=f"^Attention: {message}"):
        build(**options)
