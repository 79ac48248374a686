"""`mamba3_scan` against its reference, with NaN in all padding."""

import functools

import jax
import numpy as np
import pytest

from tests.mamba3.calls import scan
from tests.support.accuracy import assert_close, in_float64, with_gradients
from tests.support.integers import INT_MAX, ints

gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("t", "dtype", "sizes"),
    [
        (130, "bfloat16", {"h": 2, "p": 64, "n": 128, "a": 32}),
        (30, "float32", {"h": 6, "g": 2, "r": 3, "p": 67, "n": 70, "a": 35}),
        gpu(300, "bfloat16", {"h": 8, "r": 4, "p": 64, "n": 128, "a": 32}),
        gpu(100, "float16", {"h": 3, "g": 3, "r": 2, "p": 24, "n": 256, "a": 128}),
        gpu(40, "bfloat16", {"h": 2, "r": 8, "p": 136, "n": 64, "a": 1}),
    ],
)
def test_sizes(cuda, t, dtype, sizes):
    subject = scan(**sizes)
    subject.check(subject.operands(1, t, dtype, states=1), implementation=cuda)


@pytest.mark.parametrize(("dtype", "reverse"), [("float32", True), ("bfloat16", False)])
def test_segment_ids(implementation, dtype, reverse):
    """The rows have gaps and repeated ids, no real token, leading padding, and a segment for each token."""
    t, rng, subject = 70, np.random.default_rng(2), scan(r=2)
    mixed = np.where(rng.random(t) < 0.2, -3, np.cumsum(rng.random(t) < 0.05) % 2)
    ids = ints([mixed, np.full(t, -1), np.where(np.arange(t) < t // 2, -1, 7), np.arange(t)])
    operands = subject.operands(4, t, dtype, states=4, real=ids >= 0)
    subject.check(operands, segment_ids=ids, reverse=reverse, implementation=implementation)


def test_offsets_and_reset(cuda):
    t, subject = 100, scan(h=3, r=3, n=32, a=12)
    operands = subject.operands(1, t, "float16", states=5, real=[(np.arange(t) >= 30) & (np.arange(t) < t - 1)])
    operands["state"][0] = np.nan
    options = {"offsets": ints([30, 30, 32, 80, 5, t - 1]), "reset": np.array([True, False, False, False, True])}
    subject.check(operands, **options, implementation=cuda)


@pytest.mark.gpu
def test_wild_lengths_without_a_state(cuda):
    lengths, subject = ints([149, 0, -INT_MAX, INT_MAX, 1, 64]), scan()
    operands = subject.operands(6, 150, real=np.arange(150) < lengths[:, None])
    subject.check(operands, lengths=lengths, reverse=True, implementation=cuda)


def test_extreme_steps(implementation):
    """One huge decay does not swallow the small ones after it, and an infinite one is a reset."""
    subject = scan()
    operands = subject.operands(2, 70)
    operands["log_decay"][0, 3], operands["log_decay"][1, 40] = -1e4, -np.inf
    subject.check(operands, implementation=implementation)


def test_a_steady_rotation_does_not_drift(cuda):
    """A chunk turns the state by less than half of a 16-bit angle's last bit, and 128 chunks by 0.006."""
    subject, t, angle = scan(h=1, r=8), 1024, 0.45 * 128 * 2 * np.pi / 2**16
    operands = subject.operands(1, t, "bfloat16", states=1)
    for name, value in {"x": 0, "log_decay": 0, "dt": 1, "frequency": angle / t}.items():
        operands[name][:] = value
    _, state = jax.jit(functools.partial(subject, implementation=cuda))(operands)
    got, start = (np.array(x[..., :6]).view(np.complex64) for x in (state, operands["state"]))
    np.testing.assert_allclose(got, start * np.exp(-1j * angle), rtol=2e-4)


def test_a_document_owes_nothing_to_the_next_and_bits_repeat(cuda):
    subject, ids = scan(), ints([np.arange(70) >= 20])
    operands = subject.operands(1, 70, "bfloat16")
    call = jax.jit(with_gradients(lambda operands: subject(operands, segment_ids=ids, implementation=cuda)[0]))
    d_y = operands["x"].copy()
    d_y[:, :20] = 0
    y, gradients = call(operands, d_y)
    assert not any(np.asarray(gradients[name])[:, :20].any() for name in subject.token_names)
    jax.tree.map(np.testing.assert_array_equal, call(operands, d_y), (y, gradients))

    operands["frequency"][0, 65] = np.nan  # fixed point has no NaN, but must not hide one
    assert np.isnan(np.float32(call(operands, d_y)[0])[0, 65:]).all()


def test_vmap_of_grad(cuda):
    subject = scan()
    operands = subject.operands(1, 20)
    xs = np.stack([operands["x"], -2 * operands.pop("x")])

    def program(f):
        loss = jax.grad(lambda operands, x: jax.numpy.sin(f(x, **operands)[0]).sum())
        return jax.vmap(loss, (None, 0))

    got = jax.jit(program(functools.partial(subject.op, implementation=cuda)))(operands, xs)
    assert_close(got, in_float64(program(subject.reference), operands, xs), 1e-4)


def test_float64_runs_in_float64():
    subject = scan(h=4, g=2, r=4)
    operands = subject.operands(1, 20, states=1)
    got = in_float64(functools.partial(subject, implementation="xla"), operands)
    assert_close(got, in_float64(lambda operands: subject.reference(**operands), operands), 1e-13)


def test_a_rank_past_the_kernels_limit():
    subject = scan(r=9)
    with pytest.raises(ValueError, match="the rank is 9, past the kernels' limit of 8"):
        subject(subject.operands(1, 2), implementation="cuda")


@pytest.mark.large
def test_more_than_2_to_the_31_elements(cuda):
    t, h = 2**19, 68

    @jax.jit
    def last(one):
        def full(value, *shape):
            return jax.numpy.full(shape, value * one.astype(np.float32))

        def loss(x):
            unit, bias = jax.numpy.zeros((1, t, 1, 1, 8), x.dtype).at[..., 7].set(1), full(0, h, 1, 8)
            by_head = {"log_decay": -np.log(2).item(), "dt": 1, "now": 1, "later": 1}
            options = {name: full(value, 1, t, h) for name, value in by_head.items()}
            options |= {"B_bias": bias, "C_bias": bias, "D": full(0, h), "frequency": full(1, 1, t, 1)}
            return scan().op(x, unit, unit, **options, implementation=cuda)[0][0, -1, -1, 0, -1]

        y, d_x = jax.value_and_grad(loss)(jax.numpy.full((1, t, h, 1, 64), one))
        return y, d_x[0, -3:, -1, 0, -1]

    y, d_x = jax.tree.map(np.float32, last(jax.numpy.bfloat16(1)))
    np.testing.assert_allclose([y, *d_x], [2, 0.25, 0.5, 1], rtol=1e-2)
