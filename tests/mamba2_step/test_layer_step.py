"""The three kernels of `layer_step`, through `nn.Mamba2`, against the same layer on XLA."""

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
from tests.support.layers import randomized

WIDTH = 64
INT_MAX = 2**31 - 1
# Both sides round the projections, the convolution, the scan and the normalised input, each in its own way.
ROUNDINGS = 3


def ints(values):
    return np.array(values, np.int32)


def build(implementation, width=WIDTH, **settings):
    settings = {"state_size": 16, "head_dim": 16, "implementation": implementation} | settings
    return randomized(lambda: nn.Mamba2(width, **settings, rngs=nnx.Rngs(0)))


def inputs(layer, b, t, rows, dtype="float32"):
    rng = np.random.default_rng(0)
    state = jax.tree.map(lambda x: normal(rng, x.shape, x.dtype), jax.eval_shape(lambda: layer.init_state(rows)))
    return normal(rng, (b, t, layer.in_features), dtype), state


def check(f, cuda, shape, *, dtype="float32", calls="layer", **settings):
    """`f(layer, x, state)` agrees with XLA, and of our handlers calls only that one."""
    ours, theirs = build(cuda, **settings), build("xla", **settings)
    arguments = inputs(ours, *shape, dtype)
    lowered = jax.jit(f).lower(ours, *arguments)
    assert lowered.as_text().count("@jax_ssm_") == lowered.as_text().count(f"@jax_ssm_mamba2_step_{calls}") > 0
    got, want = lowered.compile()(ours, *arguments), jax.jit(f)(theirs, *arguments)
    assert jax.tree.map(lambda y: y.dtype, got) == jax.tree.map(lambda y: y.dtype, want)
    assert_close(got, want, ROUNDINGS * LIMITS[settings.get("param_dtype", "float32")][0])


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(cuda, dtype):
    check(nn.Mamba2.extend, cuda, (2, 1, 2), dtype=dtype, param_dtype=dtype)


@pytest.mark.parametrize(
    "settings",
    [{"use_bias": True, "num_groups": 2, "dt_limit": (0.3, 0.9)}, {"use_norm": False, "use_conv_bias": False}],
)
def test_settings(cuda, settings):
    check(nn.Mamba2.extend, cuda, (2, 4, 2), **settings)


@pytest.mark.parametrize("adds", [False, True])
def test_in_a_block_with_a_float32_stream(cuda, adds):
    def f(layer, x, state):
        block = Block(Norm(jnp.linspace(0.5, 2, WIDTH), 1e-3), x if adds else None)
        y, memory = layer.forward(x, Memory(state), Batch(), block)
        return y, memory.by_slot

    check(f, cuda, (3, 1, 3), param_dtype="bfloat16", dtype="float32")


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
def test_sequence_options(cuda, shape, options):
    check(lambda layer, x, state: layer.extend(x, state, **options), cuda, shape)


@pytest.mark.parametrize(("count", "calls"), [(2, "layer"), (5, "mixer")])
def test_vmap(cuda, count, calls):
    def f(layer, x, state):
        return jax.vmap(lambda scale: layer.extend(scale * x, state))(jnp.linspace(0.5, 1.5, count))

    check(f, cuda, (2, 1, 2), calls=calls)


def test_gradients(cuda):
    def f(layer, x, state):
        loss = jax.value_and_grad(lambda *xs: jnp.sum(nn.Mamba2.extend(*xs)[0] ** 2), argnums=(0, 1, 2))
        return jax.tree.leaves(loss(layer, x, state))

    check(f, cuda, (2, 2, 2))


def test_the_states_alone(cuda):
    check(lambda layer, x, state: layer.extend(x, state)[1], cuda, (2, 1, 2))


def test_a_donated_pool_is_not_copied(cuda):
    layer = build(cuda)
    x, pool = inputs(layer, 2, 1, 512)
    step = jax.jit(lambda layer, x, pool: layer.extend(x, pool, slots=ints([7, 3])), donate_argnums=2)
    memory = step.lower(layer, x, pool).compile().memory_analysis()
    assert memory.alias_size_in_bytes == pool.conv.nbytes + pool.ssm.nbytes
    assert memory.temp_size_in_bytes < pool.conv.nbytes // 8


@pytest.mark.gpu
@pytest.mark.hopper
def test_overlapping_kernels_never_read_the_last_token_s_scratch(cuda):
    """At this width the kernels last long enough to overlap, and every token reuses the same scratch."""

    def f(layer, x, state):
        return jax.lax.scan(lambda state, x: layer.extend(x[None], state)[::-1], state, x)

    check(f, cuda, (500, 1, 1), width=2048, head_dim=64, state_size=128)
