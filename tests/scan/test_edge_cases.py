"""Inputs that have broken other scans, with results worked out by hand."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ssm
from jax_ssm._ops.scan import cuda as kernels
from tests.scan.subject import subject

HALVE = -math.log(2)


class Unit:
    """A scan with x = dt = 1, whose B and C are the first unit vector. With the rate HALVE, y is 1, 1.5, 1.75, ..."""

    def __init__(self, dtype, d, n, implementation):
        self.dtype, self.d, self.n = jnp.dtype(dtype), d, n
        self.scan = functools.partial(jax_ssm.selective_scan, implementation=implementation)

    def tokens(self, values, dtype=None):
        return np.repeat(np.array(values, dtype or self.dtype)[None, :, None], self.d, axis=2)

    def states(self, values):
        return np.array(values, np.float32)[:, None, None] * np.ones((self.d, self.n), np.float32)

    def operands(self, t, rate=HALVE):
        ones, first = self.tokens([1] * t), np.tile(np.eye(1, self.n, dtype=self.dtype), (1, t, 1))
        return {"x": ones, "dt": ones, "A": np.full((self.d, self.n), rate, np.float32), "B": first, "C": first}

    def __call__(self, operands, **options):
        """The first channel's y, and the first element of each state."""
        y, state = self.scan(**operands, **options)
        return y[0, :, 0].astype(jnp.float32), state[:, 0, 0]


@pytest.fixture(params=[("float32", 1, 1), ("bfloat16", 64, 16)], ids=["general", "usual"])
def unit(request, implementation):
    return Unit(*request.param, implementation)


def assert_near(got, want, rtol=4e-3):
    np.testing.assert_allclose(got, want, rtol=rtol)


def test_strong_decay_keeps_its_gradient(unit):
    operands = unit.operands(256, -16)
    d_A = jax.jit(jax.grad(lambda A: unit(operands | {"A": A})[0].sum()))(operands["A"])
    assert np.isfinite(d_A).all()
    assert_near(d_A[0, 0], 255 * math.exp(-16), 1e-4)


def test_one_huge_step_does_not_swallow_the_small_ones(unit):
    changes = {"dt": unit.tokens([1e4] + 255 * [1e-4]), "x": unit.tokens([0, 1e4] + 254 * [0])}
    assert_near(unit(unit.operands(256, -16) | changes)[0][-1], 0.666, 6e-3)


def test_a_sequence_that_starts_inside_a_chunk(unit):
    operands = unit.operands(400, -0.01) | {"x": unit.tokens([0] * 400), "state": unit.states([1, 8])}
    assert_near(unit(operands, offsets=np.array([0, 100, 400], np.int32))[1], [math.exp(-1), 8 * math.exp(-3)], 1e-4)


def test_padding_does_not_leak(unit):
    ids = np.array([[-1, -1, 0, 0, -1]], np.int32)
    operands = {
        k: np.where(ids[..., None] < 0, np.nan, x).astype(x.dtype) if x.ndim == 3 else x
        for k, x in unit.operands(5).items()
    }
    (y, state), pull = jax.vjp(lambda operands: unit(operands, segment_ids=ids), operands)
    assert_near(y, [0, 0, 1, 1.5, 0])
    assert_near(state, [1.5])
    assert all(np.isfinite(gradient).all() for gradient in pull((y, state))[0].values())


def test_a_gap_in_the_middle(unit):
    assert_near(unit(unit.operands(4), segment_ids=np.array([[0, 0, -1, 0]], np.int32))[0], [1, 1.5, 0, 1.75])


def test_a_reset_at_the_first_step(unit):
    def first(state):
        return unit(unit.operands(1), state=state, reset=np.array([True]))[0][0]

    y, d_state = jax.value_and_grad(first)(unit.states([8]))
    assert y == 1
    assert not d_state.any()


def test_the_tail_of_a_chunk_does_not_decay_the_state(unit):
    operands = unit.operands(5, -1) | {"dt": unit.tokens([0] * 5)}
    final, slope = jax.value_and_grad(lambda s: unit(operands, state=s, dt_softplus=True)[1][0])(unit.states([0]))
    assert_near(slope[0, 0, 0], 1 / 32, 1e-5)
    assert_near(final, math.log(2) * 31 / 16, 1e-5)


def test_slot_minus_one_is_not_the_last_row(unit):
    y, pool = unit(unit.operands(1), state=unit.states([4, 8]), slots=np.array([-1], np.int32))
    assert y.tolist() == [1]
    assert pool.tolist() == [4, 8]


@pytest.mark.parametrize("t", [1, 5])
def test_channels_use_their_own_group(implementation, t):
    ones, B = np.ones((1, t, 4), np.float32), np.tile(np.array([[1], [2]], np.float32), (1, t, 1, 1))
    y, _ = jax_ssm.selective_scan(ones, ones, ones[0, :1].T, B, ones[..., :1], implementation=implementation)
    assert y[0, 0].tolist() == [1, 1, 2, 2]


def test_a_state_of_16_bit_tokens_keeps_growing(implementation):
    unit = Unit("bfloat16", 2, 1, implementation)
    step = functools.partial(unit.scan, **unit.operands(1, 0))
    state = jax.jit(lambda: jax.lax.fori_loop(1, 4096, lambda _, state: step(state=state)[1], step()[1]))()
    assert state.ravel().tolist() == [4096, 4096]


def test_softplus_is_accurate_however_small_it_is(implementation):
    dt = np.tile(np.linspace(-30, 30, 512, dtype=np.float32), (1, 5, 1))
    ones = np.ones((1, 5, 1), np.float32)
    A = np.zeros((512, 1), np.float32)
    y, _ = jax_ssm.selective_scan(np.ones_like(dt), dt, A, ones, ones, dt_softplus=True, implementation=implementation)
    assert_near(y[0, 0], np.logaddexp(0, dt[0, 0].astype(np.float64)), 3e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("t", [1, 5])
def test_more_rows_than_a_grid_axis_holds(cuda, t):
    scan = subject(d=8, n=4)
    scan.check(scan.operands(65_537, t, states=65_537), gradients=t > 1, implementation=cuda)


@pytest.mark.large
@pytest.mark.parametrize(("b", "t"), [(1, 2**20), (2**10, 2**10)], ids=["split", "whole"])
def test_past_2_to_the_31_elements(cuda, b, t):
    d, n = 2112, 16

    @jax.jit
    def last_tokens():
        ones, first = jnp.ones((b, t, d), jnp.bfloat16), jnp.broadcast_to(jnp.eye(1, n, dtype=jnp.bfloat16), (b, t, n))
        A = jnp.full((d, n), HALVE)
        y, pull = jax.vjp(
            lambda x, C: jax_ssm.selective_scan(x, ones, A, first, C, implementation=cuda)[0], ones, first
        )
        return [x[-1, -2:] for x in (y, *pull(ones))]

    y, d_x, d_C = (np.asarray(x, np.float32) for x in last_tokens())
    assert (y == 2).all()
    assert (d_x == [[1.5], [1]]).all()
    assert (d_C == 2 * d * np.eye(1, n)).all()


@pytest.mark.gpu
def test_legs_that_fill_the_card_give_the_bits_of_whole_rows(cuda, monkeypatch):
    scan, lengths = subject(d=2568, n=24), np.array([2100, 0, 1, 528, 529, 1500, 2099, 2100], np.int32)
    operands = scan.operands(8, 2100, "bfloat16", states=8)
    assert kernels._Plan.of(operands).forward_legs > 1

    def run():
        jax.clear_caches()
        return jax.tree.map(np.float32, scan.op(**operands, **scan.options, lengths=lengths, implementation=cuda))

    relayed = run()
    monkeypatch.setattr(kernels._Plan, "forward_legs", 1)
    jax.tree.map(np.testing.assert_array_equal, relayed, run())
