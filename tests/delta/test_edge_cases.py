"""Inputs that have broken other kernels for recurrences, most with results worked out by hand."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ssm
from tests.delta.subject import OP, SUBJECT, subject
from tests.support.accuracy import assert_close, normal
from tests.support.cases import on_gpu
from tests.support.meshes import training

HALVE = -math.log(2)


@dataclass(frozen=True)
class UnitRule:
    """By default q and k are the first unit vector, v = 2, beta = 1/2 and log_decay = -ln 2.

    Then S ← S / 4 + 1, which gives y = 1, 1.25, 1.3125, ...
    """

    dtype: str
    p: int
    n: int
    implementation: str

    def operands(self, t, *, b=1, h=1, g=1, v=2.0, beta=0.5, log_decay=HALVE, state=None):
        unit = np.broadcast_to(np.arange(self.n) == 0, (b, t, g, self.n)).astype(self.dtype)
        operands = {
            "x": np.broadcast_to(np.reshape(v, (-1, 1, 1)), (b, t, h, self.p)).astype(self.dtype),
            "q": unit,
            "k": unit.copy(),
            "beta": np.broadcast_to(np.reshape(beta, (-1, 1)), (b, t, h)).astype(self.dtype),
        }
        if log_decay is not None:
            operands["log_decay"] = np.broadcast_to(np.reshape(log_decay, (-1, 1)), (b, t, h)).astype(np.float32)
        if state is not None:
            operands["state"] = np.float32(state)[:, None, None, None] * np.ones((h, self.p, self.n), np.float32)
        return operands

    def __call__(self, operands, **options):
        """Returns y (b, t, h) and the states (m, h) of one channel."""
        y, state = OP(**operands, **options, scale=1, implementation=self.implementation)
        return y[..., -1].astype(jnp.float32), state[..., -1, 0]

    def run(self, operands, **options):
        return jax.tree.map(np.asarray, jax.jit(lambda operands: self(operands, **options))(operands))

    def run_with_gradients(self, operands, of, **options):
        """Returns y, the states, and the gradients of `of(y, states)`, which must be finite."""

        def loss(operands):
            results = self(operands, **options)
            return of(*results).sum(), results

        gradients, results = jax.tree.map(np.float32, jax.jit(jax.grad(loss, has_aux=True))(operands))
        assert [name for name, gradient in gradients.items() if not np.isfinite(gradient).all()] == []
        return *results, gradients

    def assert_near(self, got, want):
        np.testing.assert_allclose(np.ravel(got), want, rtol=1e-4 if self.dtype == "float32" else 1e-2)


@pytest.fixture(params=[on_gpu(("float32", 1, 1)), ("bfloat16", 64, 128)], ids=lambda sizes: sizes[0])
def rule(request, implementation):
    return UnitRule(*request.param, implementation)


def test_strong_decay_keeps_its_gradient(rule):
    *_, gradients = rule.run_with_gradients(rule.operands(256, log_decay=-16), lambda y, _: y)
    rule.assert_near(gradients["log_decay"].sum(), 255 * math.exp(-16) / 2)


def test_one_huge_decay_does_not_swallow_the_small_ones(rule):
    operands = rule.operands(256, log_decay=[-1.6e5] + 255 * [-1.6e-3], beta=0.5 * (np.arange(256) == 1))
    rule.assert_near(rule.run(operands)[0][0, -1], math.exp(-1.6e-3 * 254))


def test_a_sequence_that_starts_inside_a_chunk(rule):
    _, states = rule.run(rule.operands(400, beta=0, log_decay=-0.01, state=[1, 8]), offsets=np.array([0, 100, 400]))
    rule.assert_near(states, [math.exp(-1), 8 * math.exp(-3)])


@pytest.mark.parametrize("gap", [on_gpu(1), 70])
def test_padding_at_the_ends_and_in_the_middle_does_not_leak(rule, gap):
    ids = np.array([[-1, -1, 0, 0] + gap * [-1] + [0, -1]])
    operands = rule.operands(6 + gap)
    for x in operands.values():
        x[ids < 0] = np.nan
    y, state, gradients = rule.run_with_gradients(operands, lambda y, s: y.sum() + s, segment_ids=ids)
    rule.assert_near(y, [0, 0, 1, 1.25] + gap * [0] + [1.3125, 0])
    rule.assert_near(state, 1.3125)
    assert not any(gradient[ids < 0].any() for gradient in gradients.values())


def test_a_reset_at_the_first_step(rule):
    y, _, gradients = rule.run_with_gradients(
        rule.operands(1, state=[8]), lambda y, s: y[0] + s, reset=np.array([True])
    )
    assert y == 1
    assert not gradients["state"].any()


def test_the_tail_of_a_chunk_does_not_decay_the_state(rule):
    *_, gradients = rule.run_with_gradients(rule.operands(5, state=[1]), lambda _, state: state)
    rule.assert_near(gradients["state"].sum(), 4**-5)


@pytest.mark.parametrize("t", [1, 20])
def test_heads_read_their_own_group(rule, t):
    operands = rule.operands(t, h=4, g=2)
    operands["k"][:, :, 0] /= 2
    operands["q"][:, :, 1] *= 3
    assert rule.run(operands)[0][0, 0].tolist() == [0.5, 0.5, 3, 3]


@pytest.mark.parametrize("t", [1, 20])
def test_a_negative_slot_is_not_the_last_row(rule, t):
    y, pool = rule.run(rule.operands(t, state=[4, 8]), slots=np.array([-1]))
    assert y[0, 0] == 1
    assert pool.tolist() == [[4], [8]]


def test_the_default_state_of_16_bit_tokens_keeps_growing(implementation):
    """With k = 1/256, v = 256 and beta = 1, each token adds 1 - S / 65536."""
    operands = UnitRule("bfloat16", 2, 1, implementation).operands(1, v=256, beta=1, log_decay=None)
    operands["k"] /= 256

    def step(_, state):
        return OP(**operands, state=state, implementation=implementation)[1]

    state = jax.jit(lambda: jax.lax.fori_loop(1, 4096, step, step(0, None)))()
    np.testing.assert_allclose(state, 65536 * (1 - (1 - 1 / 65536) ** 4096), rtol=1e-4)


@pytest.mark.hopper
def test_a_key_that_repeats_reflects_the_state_each_time(rule):
    y, _, gradients = rule.run_with_gradients(rule.operands(200, v=1, beta=2, log_decay=None), lambda y, _: y[:, -1])
    assert y.ravel().tolist() == 100 * [2, 0]
    assert gradients["x"][..., -1].ravel().tolist() == 100 * [-2, 2]


@pytest.mark.hopper
def test_normalising_a_key_that_repeats_does_not_round_its_length(implementation):
    """The length enters at each of the 200 reflections. Rounded to bfloat16, it would move y by a tenth or more."""
    rule = UnitRule("bfloat16", 64, 128, implementation)
    keys = np.broadcast_to(normal(np.random.default_rng(0), (2, 128), "bfloat16"), (1, 200, 2, 128))
    y, _ = rule.run(rule.operands(200, h=2, g=2, v=1, beta=2, log_decay=None) | {"q": keys, "k": keys}, normalize=True)
    np.testing.assert_allclose(y[0].T, 2 * [100 * [2, 0]], atol=0.03)


@pytest.mark.parametrize(("t", "dtype"), [(6, "float32"), (150, "float32"), on_gpu(150, "bfloat16")])
def test_a_decay_that_wipes_the_state_is_a_reset(implementation, t, dtype):
    operands, wiped = SUBJECT.operands(2, t, dtype, states=2), [t // 2, t - 2]
    operands["log_decay"][[0, 1], wiped] = [[-np.inf], [-1e4]]
    got = SUBJECT.check(operands, implementation=implementation)
    ids = np.int32(np.arange(t) >= np.c_[wiped])
    want = SUBJECT.reference(**operands, **SUBJECT.options, segment_ids=ids)
    assert_close(got, want, SUBJECT.limits[dtype][0])


@pytest.mark.parametrize(("t", "dtype"), [(6, "float32"), (150, "float32"), on_gpu(150, "bfloat16")])
def test_zero_keys_and_queries(implementation, t, dtype):
    operands = SUBJECT.operands(2, t, dtype, states=2)
    operands["k"][0, ::2] = operands["q"][0, ::3] = operands["k"][1] = 0
    SUBJECT.check(operands, implementation=implementation)


@pytest.mark.parametrize(("n", "t"), [on_gpu(1, 70), on_gpu(96, 5), (96, 70), on_gpu(256, 70)])
def test_sizes_that_are_no_multiple_of_a_tile(implementation, n, t):
    odd = subject(3, 24, 1, n, normalize=n > 1)  # one number, normalised, has a gradient of all but zero
    odd.check(odd.operands(1, t, states=1), implementation=implementation)


@pytest.mark.parametrize("t", [1, 70])
def test_no_decay_no_normalising_and_a_given_scale(implementation, t):
    plain = subject(normalize=False, gated=False)
    plain.check(plain.operands(2, t, states=2), scale=-0.7, implementation=implementation)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("p", "n", "gradients"), [(16, 32, True), (64, 128, False)])
def test_slow_heads_on_a_long_row(implementation, p, n, gradients):
    """With so small a beta, the last state still holds a part of the first token."""
    slow = subject(2, p, 1, n, large=True)
    operands = slow.operands(1, 65536, "bfloat16", states=1)
    operands["log_decay"][:] = -1e-5
    operands["beta"] /= 4096
    operands["state"] /= 64
    slow.check(operands, gradients=gradients, implementation=implementation)


def test_xla_trains_in_memory_that_is_linear_in_the_length():
    big = subject(4, 128, 2, 128)
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, 2**15, *x.shape[2:]), x.dtype), big.operands(1, 1))
    step = jax.jit(training(lambda operands: big(operands, implementation="xla")))
    scratch = step.lower(types).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 10 * 4 * types["x"].size  # a state for each token would be 128 times the values


@pytest.mark.gpu
@pytest.mark.parametrize("t", [2, 17])
def test_more_rows_than_a_grid_s_second_axis_takes(cuda, t):
    rule = UnitRule("bfloat16", 1, 32, cuda)
    y, _, gradients = rule.run_with_gradients(rule.operands(t, b=65537), lambda y, _: y)
    rule.assert_near(y[:, 1], 1.25)
    rule.assert_near(gradients["x"][:, -2], 0.625)


@pytest.mark.large
@pytest.mark.parametrize(("h", "gradient"), [(68, False), (34, True)], ids=["forward", "training"])
def test_more_elements_than_32_bits_can_count(cuda, h, gradient):
    """Without decay, y climbs to v = 2."""
    t, p, n = 2**20, 64, 32

    def last(v):
        unit = jnp.broadcast_to(jnp.arange(n) == 0, (1, t, 1, n)).astype(v.dtype)
        y, _ = OP(v, q=unit, k=unit, beta=jnp.full((1, t, h), 0.5), scale=1, implementation=cuda)
        return y[0, -1].astype(jnp.float32).mean()

    v = jnp.full((1, t, h, p), 2, jnp.bfloat16)
    y, d_v = jax.jit(jax.value_and_grad(last))(v) if gradient else (jax.jit(last)(v), None)
    np.testing.assert_allclose(y, 2, rtol=4e-3)
    if gradient:
        np.testing.assert_allclose(np.float32(d_v[0, -2]) * h * p, 0.25, rtol=1e-2)


def test_a_cpu_needs_no_lapack_whose_solve_hangs_when_every_thread_runs_one():
    q, gates = np.ones((1, 70, 2, 4), np.float32), np.ones((1, 70, 2), np.float32)
    gradient = jax.grad(lambda k: jax_ssm.gated_delta_rule(q, k, q, -gates, gates, implementation="xla")[0].sum())
    assert "lapack" not in jax.jit(gradient).trace(q).lower(lowering_platforms=("cpu",)).as_text()
