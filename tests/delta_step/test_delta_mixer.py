"""`delta_mixer_step` against the references of the ops that it joins."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ssm import reference
from jax_ssm._ops.delta_step.api import Weights, delta_mixer_step
from tests.support.accuracy import assert_matches, normal
from tests.support.integers import INT_MAX, ints

EPSILON = 1e-3


@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
def separate_ops(v, k, q, z, a, b, weights, *, conv_state, ssm_state, negative_eigenvalues=True, **options):
    (rows, t, h, p), (g, n) = v.shape, k.shape[2:]

    def joined(v, k, q):
        parts = [v, jnp.repeat(k, h // g, axis=-2), jnp.repeat(q, h // g, axis=-2)]
        return jnp.concatenate(parts, axis=-1).reshape(*v.shape[:-2], h * (p + 2 * n))

    taps = joined(*weights.conv_kernels), weights.conv_biases and joined(*weights.conv_biases)
    windows = conv_state.reshape(*conv_state.shape[:2], h * (p + 2 * n))
    mixed, windows = reference.causal_conv1d(joined(v, k, q), *taps, activation="silu", state=windows, **options)
    v, k, q = jnp.split(mixed.reshape(rows, t, h, p + 2 * n), [p, p + n], axis=-1)
    log_decay = -jnp.exp(weights.A_log) * jax.nn.softplus(a + weights.dt_bias)
    beta = (1 + negative_eigenvalues) * jax.nn.sigmoid(b)
    y, state = reference.gated_delta_rule(q, k, v, log_decay, beta, normalize=True, state=ssm_state, **options)
    y = y / jnp.sqrt((y**2).mean(-1, keepdims=True) + EPSILON) * weights.norm_scale * jax.nn.silu(z)
    return y.astype(v.dtype), windows.reshape(conv_state.shape), state


def random_operands(b, t, m, sizes=(4, 8, 2, 16), k=4, dtype="float32", state_dtype="float32", real=None):
    """With NaN wherever `real` is false, but for `z`."""
    (h, p, g, n), rng = sizes, np.random.default_rng(0)
    parts = {"v": (h, p), "k": (g, n), "q": (g, n)}
    tokens = {name: normal(rng, (b, t, *shape), dtype) for name, shape in (parts | {"a": (h,), "b": (h,)}).items()}
    if real is not None:
        for x in tokens.values():
            x[~np.asarray(real)] = np.nan
    kernels = [normal(rng, (k, *shape), dtype, 0.5) for shape in parts.values()]
    biases = [normal(rng, shape, dtype) for shape in parts.values()]
    return tokens | {
        "z": normal(rng, (b, t, h, p), dtype),
        "weights": Weights(normal(rng, h), normal(rng, h) - 2, normal(rng, p, dtype), kernels, biases),
        "conv_state": normal(rng, (m, k - 1, h, p + 2 * n), dtype),
        "ssm_state": normal(rng, (m, h, p, n), state_dtype),
    }


step = functools.partial(delta_mixer_step, epsilon=EPSILON, negative_eigenvalues=True)
check = functools.partial(assert_matches, step, separate_ops, gradients=False)


@pytest.mark.parametrize(
    ("t", "sizes", "k", "dtype", "state_dtype"),
    [
        (1, (2, 128, 1, 128), 4, "bfloat16", "float32"),
        (1, (2, 192, 2, 96), 2, "float16", "float16"),
        (1, (1, 256, 1, 256), 3, "float32", "float32"),
        (16, (2, 40, 1, 24), 4, "bfloat16", "bfloat16"),
        (9, (3, 7, 1, 5), 8, "float32", "float32"),
        (2, (2, 8, 1, 8), 1, "float32", "bfloat16"),
    ],
)
def test_sizes_and_dtypes(cuda, t, sizes, k, dtype, state_dtype):
    check(random_operands(2, t, 2, sizes, k, dtype, state_dtype), implementation=cuda)


def test_float32_weights_without_biases(implementation):
    operands = random_operands(2, 1, 2, (4, 128, 2, 128), dtype="bfloat16")
    operands["weights"] = random_operands(2, 1, 2, (4, 128, 2, 128))["weights"]._replace(conv_biases=None)
    check(operands, negative_eigenvalues=False, implementation=implementation)


@pytest.mark.parametrize("t", [1, 5])
def test_wild_slots_and_lengths(cuda, t):
    read, write = ints([4, -1, 4, 9, INT_MAX, 2, 5, 1, 8]), ints([0, 3, -1, -INT_MAX, 7, 2, INT_MAX, 6, 8])
    lengths = ints([t, INT_MAX, 1, t, 0, 2, t, -INT_MAX, 0])
    operands = random_operands(9, t, 9, real=np.arange(t) < lengths[:, None])
    for name in ("conv_state", "ssm_state"):
        operands[name][[0, 3, 5, 6, 7]] = np.nan
    check(operands, slots=(read, write), lengths=lengths, reset=read == 5, implementation=cuda)


def test_segments_in_reverse(implementation):
    ids = ints([[0, 0, -1, 0, 1, 1], [-1] * 6, [3, 4, 4, 4, 4, -1]])
    check(random_operands(3, 6, 3, real=ids >= 0), segment_ids=ids, reverse=True, implementation=implementation)


def test_offsets(cuda):
    operands = random_operands(1, 9, 4, real=[[False] + [True] * 7 + [False]])
    check(operands, offsets=ints([1, 2, 2, 7, 8]), implementation=cuda)


@pytest.mark.parametrize(("t", "sizes"), [(1, (4, 8, 2, 16)), (3, (1, 160, 1, 128))], ids=["token", "two-passes"])
def test_a_slot_for_each_token(implementation, t, sizes):
    # The first token overwrites the slot that its row started from.
    read, write = ints([0, 1, 2]), ints([[0, 3, 4], [-1, INT_MAX, 5], [6, 7, 8]])[:, :t]
    lengths = ints([t, t, t - 1])
    operands = random_operands(3, t, 9, sizes, real=np.arange(t) < lengths[:, None])
    check(operands, slots=(read, write), lengths=lengths, implementation=implementation)


def test_gradients(cuda):
    check(random_operands(2, 3, 2), gradients=True, implementation=cuda)


@pytest.mark.parametrize(
    ("shape", "k", "message"),
    [((1, 1, 1), 9, "k is 9"), ((1, 17, 1), 4, "a row has 17 tokens")],
    ids=["taps", "tokens"],
)
def test_limits(shape, k, message):
    with pytest.raises(ValueError, match=f"^delta_mixer_step: .*{message}"):
        step(**random_operands(*shape, k=k), implementation="cuda")
