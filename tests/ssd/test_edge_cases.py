"""Inputs with a known answer that have broken kernels of this kind.

Unless a test says otherwise, x = dt = 1, B = C = the first unit vector and A = -ln 2, which gives y = 1, 1.5, 1.75, ...
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ssm


@dataclass
class Scan:
    dtype: str
    p: int
    n: int
    implementation: str

    def operands(self, t, *, b=1, h=1, g=1, x=1.0, dt=1.0, A=-math.log(2), state=None):  # noqa: B008
        unit = np.broadcast_to(np.arange(self.n) == 0, (b, t, g, self.n)).astype(self.dtype)
        operands = {
            "x": np.broadcast_to(np.reshape(x, (-1, 1, 1)), (b, t, h, self.p)).astype(self.dtype),
            "dt": np.broadcast_to(np.reshape(dt, (-1, 1)), (b, t, h)).astype(np.float32),
            "A": np.full(h, A, np.float32),
            "B": unit,
            "C": unit.copy(),
        }
        if state is not None:
            operands["state"] = np.float32(state)[:, None, None, None] * np.ones((h, self.p, self.n), np.float32)
        return operands

    def __call__(self, operands, **options):
        """Returns y (b, t, h) and the states (m, h) of one channel."""
        y, state = jax_ssm.ssd(**operands, **options, implementation=self.implementation)
        return y[..., -1].astype(jnp.float32), state[..., -1, 0]

    def assert_near(self, got, want):
        np.testing.assert_allclose(np.ravel(got), want, rtol=1e-4 if self.dtype == "float32" else 1e-2)


@pytest.fixture(params=[("float32", 1, 1), ("bfloat16", 64, 128)], ids=["float32", "bfloat16"])
def scan(request, implementation):
    return Scan(*request.param, implementation)


def test_overflow_behind_the_mask(scan):
    gradients = jax.grad(lambda xs: scan(xs)[0].sum())(scan.operands(256, A=-16))
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())
    scan.assert_near(gradients["A"], 255 * math.exp(-16))


def test_small_steps_after_a_huge_one(scan):
    y, _ = scan(scan.operands(256, A=-16, dt=[1e4] + 255 * [1e-4], x=1e4 * (np.arange(256) == 1)))
    scan.assert_near(y[0, -1], math.exp(-16e-4 * 254))


def test_a_sequence_that_starts_inside_a_chunk(scan):
    _, states = scan(scan.operands(400, x=0, A=-0.01, state=[1, 8]), offsets=np.array([0, 100, 400]))
    scan.assert_near(states, [math.exp(-1), 8 * math.exp(-3)])


@pytest.mark.parametrize("tail", [1, 70])
def test_padding_does_not_leak(scan, tail):
    ids = np.array([[-1, -1, 0, 0] + tail * [-1]])
    operands = scan.operands(4 + tail)
    for name in ("x", "dt", "B", "C"):
        operands[name][ids < 0] = np.nan
    (y, state), pull = jax.vjp(lambda xs: scan(xs, segment_ids=ids), operands)
    scan.assert_near(y, [0, 0, 1, 1.5] + tail * [0])
    scan.assert_near(state, 1.5)
    assert all(np.isfinite(gradient).all() for gradient in pull((y + 1, state))[0].values())


@pytest.mark.parametrize("gap", [1, 70])
def test_a_gap_in_the_middle(scan, gap):
    y, _ = scan(scan.operands(3 + gap), segment_ids=np.array([[0, 0] + gap * [-1] + [0]]))
    scan.assert_near(y, [1, 1.5] + gap * [0] + [1.75])


def test_a_reset_at_the_first_step(scan):
    (y, state), pull = jax.vjp(lambda xs: scan(xs, reset=np.array([True])), scan.operands(1, state=[8]))
    scan.assert_near(y, 1)
    assert not pull((y, state))[0]["state"].any()


def test_a_chunk_s_tail_does_not_decay_the_state(scan):
    operands = scan.operands(5, dt=0, A=-1, state=[1])
    gradients = jax.grad(lambda xs: scan(xs, dt_softplus=True)[1].sum())(operands)
    scan.assert_near(gradients["state"].sum(), 1 / 32)


@pytest.mark.parametrize("t", [1, 20])
def test_heads_read_their_own_group(scan, t):
    operands = scan.operands(t, h=4, g=2)
    operands["B"][:, :, 1] *= 2
    scan.assert_near(scan(operands)[0][0, 0], [1, 1, 2, 2])


def test_the_default_state_keeps_growing(implementation):
    operands = Scan("bfloat16", 1, 1, implementation).operands(1, A=0)

    def step(_, state):
        return jax_ssm.ssd(**operands, state=state, implementation=implementation)[1]

    assert jax.lax.fori_loop(1, 4096, step, step(0, None)) == 4096


@pytest.mark.parametrize("t", [1, 20])
def test_a_negative_slot_is_not_the_last_row(scan, t):
    y, pool = scan(scan.operands(t, state=[4, 8]), slots=np.array([-1]))
    scan.assert_near(y[0, 0], 1)
    scan.assert_near(pool, [4, 8])


@pytest.mark.gpu
@pytest.mark.parametrize("t", [2, 17])
def test_more_rows_than_a_grid_s_second_axis_takes(cuda, t):
    scan = Scan("bfloat16", 1, 1, cuda)
    (y, state), pull = jax.vjp(scan, scan.operands(t, b=65537))
    scan.assert_near(y[:, 1], 1.5)
    scan.assert_near(pull((jnp.ones_like(y), 0 * state))[0]["x"][:, -2].astype(jnp.float32), 1.5)


@pytest.mark.large
def test_more_elements_than_32_bits_can_count(cuda):
    t, h, p, n = 2**20, 68, 64, 16

    def last(x):
        unit = jnp.broadcast_to(jnp.arange(n) == 0, (1, t, 1, n)).astype(x.dtype)
        y, _ = jax_ssm.ssd(x, jnp.ones((1, t, h)), jnp.full(h, -math.log(2)), unit, unit, implementation=cuda)
        return y[0, -1].astype(jnp.float32).mean()

    y, d_x = jax.jit(jax.value_and_grad(last))(jnp.ones((1, t, h, p), jnp.bfloat16))
    assert y == 2
    np.testing.assert_allclose(np.float32(d_x[0, -2]) * h * p, 0.5, rtol=1e-2)
