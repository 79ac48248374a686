"""The three decoding kernels of `Mamba2` and `GatedDeltaNet` in one call, against the same layer on XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ssm import nn
from jax_ssm._ops.project.api import Norm
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._part import Block, Memory
from tests.support.accuracy import DTYPES, LIMITS, assert_close, normal
from tests.support.integers import INT_MAX, ints
from tests.support.layers import randomized

WIDTH = 64
# Both sides round the projections, the convolution, the scan and the normalised input, each in its own way.
ROUNDINGS = 3
LAYERS = {
    "mamba2": functools.partial(nn.Mamba2, state_size=16, head_dim=16),
    "delta": functools.partial(nn.GatedDeltaNet, num_heads=8, num_key_heads=4, head_dim=16, key_dim=24),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)
extend = nn.Mamba2.extend  # which both layers inherit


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


@pytest.mark.parametrize(("kind", "adds"), [("mamba2", False), ("mamba2", True), ("delta", True)])
def test_in_a_block_with_a_float32_stream(kind, cuda, adds):
    def f(layer, x, state):
        block = Block(Norm(jnp.linspace(0.5, 2, WIDTH), 1e-3, offset=1.0), x if adds else None)
        y, memory = layer.forward(x, Memory(state), Batch(), block)
        return y, memory.by_slot

    check(f, kind, cuda, (3, 1, 3), param_dtype="bfloat16", dtype="float32")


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
@each_layer
def test_sequence_options(kind, cuda, shape, options):
    check(lambda layer, x, state: layer.extend(x, state, **options), kind, cuda, shape)


@pytest.mark.parametrize(("count", "calls"), [(2, "layer"), (5, "mixer")])
@each_layer
def test_vmap(kind, cuda, count, calls):
    def f(layer, x, state):
        return jax.vmap(lambda scale: layer.extend(scale * x, state))(jnp.linspace(0.5, 1.5, count))

    check(f, kind, cuda, (2, 1, 2), calls=calls)


@each_layer
def test_gradients(kind, cuda):
    def f(layer, x, state):
        loss = jax.value_and_grad(lambda *xs: jnp.sum(extend(*xs)[0] ** 2), argnums=(0, 1, 2))
        return jax.tree.leaves(loss(layer, x, state))

    check(f, kind, cuda, (2, 2, 2))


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

    sizes = {"state_size": 128} if kind == "mamba2" else {"key_dim": 128, "num_heads": 32}
    check(f, kind, cuda, (500, 1, 1), width=2048, head_dim=64, **sizes)
