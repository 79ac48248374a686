"""Inputs that have broken other kernels for these two scans, with results worked out by hand."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.unit_scan import UnitScan

SIZES = [
    ("ssd", "float32", 1, 1),
    ("ssd", "bfloat16", 64, 128),
    ("scan", "float32", 1, 1),
    ("scan", "bfloat16", 64, 16),
]


@pytest.fixture(params=SIZES, ids=lambda sizes: "-".join(sizes[:2]))
def scan(request, implementation):
    return UnitScan(*request.param, implementation)


def run(scan, operands, **options):
    return jax.jit(scan)(operands, **options)


def run_with_gradients(scan, operands, of, **options):
    """Returns y, the states, and the gradients of `of(y, states)`."""

    def loss(operands):
        results = scan(operands, **options)
        return of(*results).sum(), results

    gradients, results = jax.tree.map(np.float32, jax.jit(jax.grad(loss, has_aux=True))(operands))
    return *results, gradients


def test_strong_decay_keeps_its_gradient(scan):
    *_, gradients = run_with_gradients(scan, scan.operands(256, A=-16), lambda y, _: y)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())
    scan.assert_near(gradients["A"], 255 * math.exp(-16), unrounded=1e-4)


def test_one_huge_step_does_not_swallow_the_small_ones(scan):
    operands = scan.operands(256, A=-16, dt=[1e4] + 255 * [1e-4], x=1e4 * (np.arange(256) == 1))
    x, dt = float(operands["x"].max()), float(operands["dt"].min())
    scan.assert_near(np.asarray(run(scan, operands)[0])[0, -1], x * dt * math.exp(-16 * dt * 254))


def test_a_sequence_that_starts_inside_a_chunk(scan):
    _, states = run(scan, scan.operands(400, x=0, A=-0.01, state=[1, 8]), offsets=np.array([0, 100, 400]))
    scan.assert_near(states, [math.exp(-1), 8 * math.exp(-3)], unrounded=1e-4)


@pytest.mark.parametrize("tail", [1, 70])
def test_padding_does_not_leak(scan, tail):
    ids = np.array([[-1, -1, 0, 0] + tail * [-1]])
    operands = scan.operands(4 + tail)
    for name in ("x", "dt", "B", "C"):
        operands[name][ids < 0] = np.nan
    y, state, gradients = run_with_gradients(scan, operands, lambda y, s: y.sum() + s, segment_ids=ids)
    scan.assert_near(y, [0, 0, 1, 1.5] + tail * [0])
    scan.assert_near(state, 1.5)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


@pytest.mark.parametrize("gap", [1, 70])
def test_a_gap_in_the_middle(scan, gap):
    y, _ = run(scan, scan.operands(3 + gap), segment_ids=np.array([[0, 0] + gap * [-1] + [0]]))
    scan.assert_near(y, [1, 1.5] + gap * [0] + [1.75])


def test_a_reset_at_the_first_step(scan):
    operands = scan.operands(1, state=[8])
    y, _, gradients = run_with_gradients(scan, operands, lambda y, s: y.sum() + s, reset=np.array([True]))
    assert y == 1
    assert not gradients["state"].any()


def test_the_tail_of_a_chunk_does_not_decay_the_state(scan):
    operands = scan.operands(5, dt=0, A=-1, state=[1])
    _, state, gradients = run_with_gradients(scan, operands, lambda _, state: state, dt_softplus=True)
    scan.assert_near(gradients["state"].sum(), 1 / 32, unrounded=1e-5)
    scan.assert_near(state, 1 / 32 + math.log(2) * 31 / 16, unrounded=1e-5)


@pytest.mark.parametrize("t", [1, 20])
def test_heads_read_their_own_group(scan, t):
    operands = scan.operands(t, h=4, g=2)
    operands["B"][:, :, 1] *= 2
    assert np.asarray(run(scan, operands)[0])[0, 0].tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("t", [1, 20])
def test_a_negative_slot_is_not_the_last_row(scan, t):
    y, pool = run(scan, scan.operands(t, state=[4, 8]), slots=np.array([-1]))
    assert np.asarray(y)[0, 0] == 1
    assert pool.tolist() == [[4], [8]]


@pytest.mark.parametrize("op", ["ssd", "scan"])
def test_the_default_state_of_16_bit_tokens_keeps_growing(op, implementation):
    scan = UnitScan(op, "bfloat16", 2, 1, implementation)
    operands = scan.operands(1, A=0)

    def step(_, state):
        return scan.whole(operands, state=state)[1]

    assert jnp.ravel(jax.jit(lambda: jax.lax.fori_loop(1, 4096, step, step(0, None)))()).tolist() == [4096, 4096]
