"""What is particular to `causal_conv1d`. tests/recurrent covers the sequence options and the transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ssm
from tests.conv.subject import subject
from tests.support.accuracy import assert_close, in_float64, normal
from tests.support.integers import ints


@pytest.mark.parametrize(
    ("t", "d", "k", "dtype"),
    [
        (1, 5376, 4, "bfloat16"),
        (4, 1027, 8, "float32"),
        (5, 1, 1, "float32"),
        (16, 260, 2, "float16"),
        (17, 130, 3, "float32"),
        (33, 35, 4, "bfloat16"),
        (70, 128, 5, "float16"),
        (6, 40, 8, "float32"),
        (1100, 8, 4, "bfloat16"),
    ],
)
def test_sizes(implementation, t, d, k, dtype):
    conv = subject(d, k)
    conv.check(conv.operands(2, t, dtype, states=2), implementation=implementation)


def test_short_segments_under_a_wide_filter(implementation):
    conv, rng = subject(6, 8), np.random.default_rng(3)
    ids = ints(np.where(rng.random((3, 50)) < 0.2, -1, np.cumsum(rng.random((3, 50)) < 0.2, axis=1)))
    conv.check(conv.operands(3, 50, states=3, real=ids >= 0), segment_ids=ids, implementation=implementation)


def test_no_bias_and_no_activation(implementation):
    conv = subject()
    operands = conv.operands(2, 40)
    del operands["bias"]
    conv.options.clear()
    conv.check(operands, implementation=implementation)


@pytest.mark.parametrize("t", [2, 40])
def test_each_operand_has_its_own_dtype(implementation, t):
    conv = subject()
    operands = conv.operands(2, t, "bfloat16", states=2)
    dtypes = {"weight": jnp.float16, "bias": jnp.bfloat16, "state": jnp.float32}
    conv.check(operands | {name: operands[name].astype(dtypes[name]) for name in dtypes}, implementation=implementation)


@pytest.mark.parametrize(("t", "start", "columns"), [(1, 8, 40), (40, 8, 40), (40, 3, 40), (40, 8, 33)])
def test_a_window_of_columns(implementation, t, start, columns):
    conv = subject()
    operands = conv.operands(2, t, "bfloat16", states=2)
    wide = np.full((2, t, columns), np.nan, jnp.bfloat16)
    wide[..., start : start + 24] = operands["x"]
    conv.check(operands | {"x": wide}, start=start, implementation=implementation)


def test_a_window_is_not_copied(cuda_calls):
    (call,) = cuda_calls(lambda x: jax_ssm.causal_conv1d(x, np.ones((4, 8)), start=16), np.ones((2, 5, 40)))
    assert "tensor<2x5x40xf32>" in call


def test_fewer_tokens_than_the_window(implementation):
    weight = np.array([[1.0], [10.0], [100.0], [1000.0]])
    call = functools.partial(jax_ssm.causal_conv1d, weight=weight, implementation=implementation)
    (y, state), pull = jax.vjp(lambda x, state: call(x, state=state), jnp.full((1, 1, 1), 4.0), column(1, 2, 3))
    assert (y.item(), state.ravel().tolist()) == (4321, [2, 3, 4])
    d_x, d_state = pull((jnp.zeros_like(y), column(10, 20, 30)))
    assert (d_x.item(), d_state.ravel().tolist()) == (30, [0, 10, 20])


def column(*values):
    return jnp.array(values, jnp.float32).reshape(1, -1, 1)


@pytest.mark.parametrize(
    ("ids", "y", "state"),
    [([-1, -1, 0, 0, -1], [0, 0, 1, 1.5, 0], [1, 1]), ([0, 0, -1, 0, 1], [1, 1.5, 0, 1.75, 1], [0, 1])],
    ids=["padding that leaks", "a gap in the middle"],
)
def test_the_window_skips_padding(implementation, ids, y, state):
    x = column(*np.where(ints(ids) < 0, np.nan, 1))
    got = jax_ssm.causal_conv1d(x, column(0.25, 0.5, 1)[0], segment_ids=ints([ids]), implementation=implementation)
    assert [result.ravel().tolist() for result in got] == [y, state]


@pytest.mark.parametrize("k", [2, 5])
def test_an_infinite_token_reaches_only_k_outputs(implementation, k):
    conv = subject(8, k)
    operands = conv.operands(1, 40)
    operands["x"][0, 14] = np.inf
    y, _ = conv(operands, implementation=implementation)
    assert np.isfinite(np.delete(y[0], range(14, 14 + k), axis=0)).all()


@pytest.mark.parametrize(
    "options",
    [{"lengths": ints([0, 1, 40])}, {"segment_ids": ints([[0] * 38 + [1, -1], [0] + [1] * 39, [-1] * 40])}],
    ids=["lengths", "segments"],
)
def test_only_the_state_and_only_its_gradient(implementation, options):
    def program(f):
        def loss(state, operands):
            return sum(jnp.sin(y).sum() for y in f(**operands | {"state": state}, **options))

        return lambda operands: (f(**operands, **options)[1], jax.grad(loss)(operands["state"], operands))

    operands = subject().operands(3, 40, states=3)
    got = jax.jit(program(functools.partial(jax_ssm.causal_conv1d, implementation=implementation)))(operands)
    assert_close(got, in_float64(program(jax_ssm.reference.causal_conv1d), operands), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("t", [1, 5])
def test_more_rows_than_a_grid_axis(cuda, t):
    conv = subject(4)
    conv.check(conv.operands(65537, t, states=65537), implementation=cuda)


@pytest.mark.large
def test_past_2_to_the_31_elements(cuda):
    t, d = 2**19 + 40, 4096

    @jax.jit
    def tails(tail):
        def call(x):
            return jax_ssm.causal_conv1d(x, jnp.ones((2, d)), implementation=cuda)

        (y, state), pull = jax.vjp(call, jnp.pad(tail, [(0, 0), (t - 3, 0), (0, 0)]))
        return y[0, -3:, -1], state[0, :, -1], pull((y, state))[0][0, -3:, -1]

    results = tails(jnp.broadcast_to(column(1, 2, 4), (1, 3, d)).astype(jnp.bfloat16))
    assert [result.tolist() for result in results] == [[1, 3, 6], [4], [4, 9, 10]]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": np.ones((4, 23))}, ValueError, r"weight has shape \(4, 23\), but must be \(k, d\) = \(k, 24\)"),
        ({"weight": np.ones((0, 24))}, ValueError, "k must be at least 1"),
        ({"bias": np.ones(3)}, ValueError, r"bias has shape \(3,\), but must be \(d,\) = \(24,\)"),
        ({"state": np.ones((2, 4, 24))}, ValueError, r"state has shape \(2, 4, 24\), but must be .* = \(2, 3, 24\)"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'. Use None or \"silu\""),
        ({"start": 1}, ValueError, "start is 1, but weight's 24 channels from there pass the end of x"),
        ({"start": -1}, ValueError, "start is -1, but must be at least 0"),
        ({"weight": np.ones((9, 24)), "implementation": "cuda"}, ValueError, "k is 9, past the kernels' limit of 8"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=f"^causal_conv1d: .*{message}"):
        jax_ssm.causal_conv1d(**subject().operands(2, 5) | changes)


def test_xla_serves_any_width():
    conv = subject(3, 11)
    conv.check(conv.operands(2, 7) | {"state": normal(np.random.default_rng(1), (2, 10, 3))}, implementation="xla")
