"""A layer's decoding kernels in one call, against the same layer on XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ssm import nn
from jax_ssm._ops.project.api import Norm, Residual
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._mlp import MLP
from jax_ssm.nn._part import Block, Memory
from jax_ssm.nn._projection import first_matrix
from tests.support.accuracy import DTYPES, LIMITS, assert_close, normal
from tests.support.integers import INT_MAX, ints
from tests.support.layers import randomized

WIDTH = 64
# Both sides round the projections, the convolution, the scan and the normalised input, each in its own way.
ROUNDINGS = 3
LAYERS = {
    "mamba2": functools.partial(nn.Mamba2, state_size=16, head_dim=16),
    "delta": functools.partial(nn.GatedDeltaNet, num_heads=8, num_key_heads=4, head_dim=16, key_dim=24),
    "mamba": functools.partial(nn.Mamba, dt_rank=8),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)
each_mixer = pytest.mark.parametrize(
    "kind", ["mamba2", "delta"]
)  # which serve several tokens, and have a call without the projections
extend = nn.Mamba2.extend  # which all the layers inherit


def build(kind, implementation, width=WIDTH, **settings):
    return randomized(lambda: LAYERS[kind](width, **settings, implementation=implementation, rngs=nnx.Rngs(0)))


def inputs(layer, b, t, rows, dtype="float32"):
    rng = np.random.default_rng(0)
    state = jax.tree.map(lambda x: normal(rng, x.shape, x.dtype), jax.eval_shape(lambda: layer.init_state(rows)))
    return normal(rng, (b, t, layer.in_features), dtype), state


def check(f, kind, cuda, shape, *, dtype="float32", calls="layer", **settings):
    """`f(layer, x, state)` agrees with XLA, and of our handlers calls only that one."""
    ours, theirs = build(kind, cuda, **settings), build(kind, "xla", **settings)
    arguments = inputs(ours, *shape, dtype)
    lowered = jax.jit(f).lower(ours, *arguments)
    assert lowered.as_text().count("@jax_ssm_") == lowered.as_text().count(f"@jax_ssm_{kind}_step_{calls}") > 0
    got, want = lowered.compile()(ours, *arguments), jax.jit(f)(theirs, *arguments)
    assert jax.tree.map(lambda y: y.dtype, got) == jax.tree.map(lambda y: y.dtype, want)
    assert_close(got, want, ROUNDINGS * LIMITS[settings.get("param_dtype", "float32")][0])


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", DTYPES)
@each_layer
def test_dtypes(kind, cuda, dtype):
    check(extend, kind, cuda, (2, 1, 2), dtype=dtype, param_dtype=dtype)


@pytest.mark.parametrize("length", [1, 0])
def test_one_row_whose_heads_share_blocks(cuda, length):
    def f(layer, x, state):
        return layer.forward(x, Memory(state), Batch(lengths=ints([length]), slots=(ints([1]), ints([0]))), Block())[:2]

    check(f, "mamba2", cuda, (1, 1, 2), num_heads=4, head_dim=24, num_groups=2)


@each_mixer
def test_many_rows(kind, cuda):
    check(extend, kind, cuda, (4, 3, 4), dtype="bfloat16", param_dtype="bfloat16", use_bias=True)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mamba2", {"use_bias": True, "num_groups": 2, "dt_limit": (0.3, 0.9)}),
        ("mamba2", {"use_norm": False, "use_conv_bias": False}),
        ("delta", {"use_bias": True, "use_conv_bias": True, "negative_eigenvalues": True, "epsilon": 0.1}),
    ],
)
def test_settings(kind, cuda, settings):
    check(extend, kind, cuda, (2, 4, 2), **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_bias": True, "use_norms": True, "use_norm_scales": True, "epsilon": 0.1, "state_size": 12, "dt_rank": 40},
        {"use_conv_bias": False, "use_norms": True, "conv_width": 2, "state_size": 4, "expand": 8.125},
        {"dt_rank": 480, "expand": 5.125, "conv_width": 1},  # the most columns, and so the smallest tiles
    ],
    ids=["jamba", "a ragged tile", "many tiles"],
)
@pytest.mark.hopper
def test_mamba_s_settings(cuda, settings):
    check(extend, "mamba", cuda, (2, 1, 2), **settings)


@pytest.mark.parametrize("settings", [{"state_size": 20}, {"dt_rank": 3}, {"conv_width": 5}, {"dt_rank": 484}], ids=str)
def test_other_mamba_layers_use_the_separate_kernels(cuda_calls, settings):
    layer = nnx.eval_shape(lambda: LAYERS["mamba"](WIDTH, **settings, rngs=nnx.Rngs(0)))
    assert sum("scan_step" in call for call in cuda_calls(extend, layer, *inputs(layer, 1, 1, 1))) == 1


def block_of(x, multiplier):
    norm = Norm(jnp.linspace(0.5, 2, x.shape[-1]), 1e-3, offset=1.0)
    return Block(norm, multiplier and (x if multiplier == 1 else Residual(x, multiplier)))


@pytest.mark.parametrize(
    ("kind", "rows", "multiplier"), [("mamba2", 3, None), ("mamba2", 8, 0.3), ("delta", 3, 1), ("mamba", 5, 1)]
)
def test_in_a_block_with_a_float32_stream(kind, cuda, rows, multiplier):
    def f(layer, x, state):
        y, memory, _ = layer.forward(x, Memory(state), Batch(upcoming=jnp.ones((33, 7))), block_of(x, multiplier))
        return y, memory.by_slot

    check(f, kind, cuda, (rows, 1, rows), param_dtype="bfloat16", dtype="float32")


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("steps", "rows", "width", "hidden", "dtype"),
    [
        (2, 1, WIDTH, 136, "float32"),
        (1, 7, WIDTH, 136, "float32"),
        (1, 2, 8, 4344, "bfloat16"),  # a warp has more tiles than its stages and registers hold
        (1, 35, 328, 136, "bfloat16"),  # a block meets several runs of columns, and a run several blocks
        (1, 64, 8, 24, "float16"),
        pytest.param(
            200, 1, 1024, 4096, "float32", marks=pytest.mark.gpu
        ),  # the kernels overlap, and reuse their scratch
        pytest.param(200, 8, 1024, 4096, "float32", marks=pytest.mark.gpu),
        pytest.param(50, 50, 1024, 4096, "bfloat16", marks=pytest.mark.gpu),
    ],
)
def test_a_gated_mlp(cuda, steps, rows, width, hidden, dtype):
    def f(mlp, xs, memory):
        return jax.lax.map(lambda x: mlp.forward(x, memory, Batch(upcoming=first_matrix(mlp)), block_of(x, 3.0)).y, xs)

    make = functools.partial(MLP, width, hidden_features=hidden, gated=True, use_bias=True, param_dtype=dtype)
    ours, theirs = (randomized(lambda i=i: make(implementation=i, rngs=nnx.Rngs(0))) for i in (cuda, "xla"))
    xs = normal(np.random.default_rng(0), (steps, rows, 1, width), dtype)
    lowered = jax.jit(f).lower(ours, xs, Memory())
    assert lowered.as_text().count("@jax_ssm_") == lowered.as_text().count("@jax_ssm_project_mlp") == 1
    want = jax.jit(f)(theirs, xs, None)
    assert_close(lowered.compile()(ours, xs, Memory()), want, ROUNDINGS * LIMITS[dtype][0])


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("rows", "sizes"),
    [
        (9, {}),
        pytest.param(8, {"width": 2048, "head_dim": 64, "state_size": 128}, marks=pytest.mark.gpu),
        pytest.param(40, {"width": 1024, "head_dim": 64, "state_size": 128}, marks=pytest.mark.gpu),
    ],
)
def test_a_loop_with_a_backlog(cuda, rows, sizes):
    steps, slots = 8 if sizes else 3, jnp.arange(rows, dtype=jnp.int32)[::-1]

    def f(layer, x, state):
        def step(state, i):
            batch = Batch(slots=(slots, slots), behind=jnp.full(rows, i), defers=jnp.full(rows, i + 1 < steps))
            y, memory, _ = layer.forward(x[:, i, None], Memory(state), batch, block_of(x[:, i, None], 1))
            return memory.by_slot, y

        state, ys = jax.lax.scan(step, layer.with_backlog(state, rows, steps), jnp.arange(steps, dtype=jnp.int32))
        return ys, state.by_slot

    check(f, "mamba2", cuda, (rows, steps, rows), dtype="bfloat16", param_dtype="bfloat16", **sizes)


def test_a_narrow_state_gets_no_backlog():
    layer = nnx.eval_shape(lambda: LAYERS["mamba2"](WIDTH, rngs=nnx.Rngs(0)))
    state = jax.tree.map(lambda x: x.astype(jnp.bfloat16), layer.init_state(16))
    assert layer.with_backlog(state, 16, 8) is state


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4, 1, 5), {"slots": (ints([4, -1, 2, 1]), ints([0, 3, INT_MAX, 1])), "lengths": ints([1, INT_MAX, 1, -9])}),
        ((2, 3, 6), {"slots": (ints([0, 1]), ints([[0, 2, 3], [-1, 4, INT_MAX]]))}),
        ((1, 8, 3), {"offsets": ints([1, 3, 3, 7]), "reset": np.array([True, False, False])}),
        ((2, 4, 2), {"segment_ids": ints([[0, -1, 0, 1], [2, 3, 3, -1]]), "reverse": True}),
    ],
    ids=["wild", "draft", "offsets", "segments"],
)
@each_mixer
def test_sequence_options(kind, cuda, shape, options):
    check(lambda layer, x, state: layer.extend(x, state, **options), kind, cuda, shape)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (6, {"slots": (ints([4, -1, 2, 1]), ints([0, 3, INT_MAX, 5])), "lengths": ints([1, INT_MAX, 1, -9])}),
        (6, {"slots": (ints([0, 1, 2, 3]), ints([[4], [-1], [5], [3]])), "lengths": ints([1, 1, 0, 1])}),
        (4, {"segment_ids": ints([[0], [-1], [2], [-1]]), "reset": np.arange(4) > 1, "reverse": True}),
    ],
    ids=["wild", "draft", "segments"],
)
def test_mamba_s_sequence_options(cuda, rows, options):
    check(lambda layer, x, state: layer.extend(x, state, **options), "mamba", cuda, (4, 1, rows))


@pytest.mark.parametrize(("count", "calls"), [(2, "layer"), (5, "mixer")])
@each_mixer
def test_vmap(kind, cuda, count, calls):
    def f(layer, x, state):
        return jax.vmap(lambda scale: layer.extend(scale * x, state))(jnp.linspace(0.5, 1.5, count))

    check(f, kind, cuda, (2, 1, 2), calls=calls)


@each_layer
def test_gradients(kind, cuda):
    def f(layer, x, state):
        loss = jax.value_and_grad(lambda *xs: jnp.sum(extend(*xs)[0] ** 2), argnums=(0, 1, 2))
        return jax.tree.leaves(loss(layer, x, state))

    check(f, kind, cuda, (2, 1 if kind == "mamba" else 2, 2))


@each_layer
def test_the_states_alone(kind, cuda):
    check(lambda layer, x, state: layer.extend(x, state)[1], kind, cuda, (2, 1, 2))


@each_layer
def test_a_donated_pool_is_not_copied(kind, cuda):
    layer = build(kind, cuda)
    x, pool = inputs(layer, 2, 1, 512)
    step = jax.jit(lambda layer, x, pool: layer.extend(x, pool, slots=ints([7, 3])), donate_argnums=2)
    memory = step.lower(layer, x, pool).compile().memory_analysis()
    assert memory.alias_size_in_bytes == pool.conv.nbytes + pool.ssm.nbytes
    assert memory.temp_size_in_bytes < pool.conv.nbytes // 8


@pytest.mark.gpu
@pytest.mark.hopper
@each_layer
def test_overlapping_kernels_never_read_the_last_token_s_scratch(kind, cuda):
    """At this width the kernels last long enough to overlap, and every token reuses the same scratch."""

    def f(layer, x, state):
        return jax.lax.scan(lambda state, x: layer.extend(x[None], state)[::-1], state, x)

    sizes = {
        "mamba2": {"head_dim": 64, "state_size": 128},
        "delta": {"head_dim": 64, "key_dim": 128, "num_heads": 32},
        "mamba": {"dt_rank": 128},
    }
    check(f, kind, cuda, (500, 1, 1), width=2048, **sizes[kind])
