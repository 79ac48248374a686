"""The kernel that makes the gradients of q, k, beta and log_decay."""

import jax
import numpy as np
import pytest

from tests.delta.subject import CHUNKED_REFERENCE, OP, REFERENCE, limits, subject
from tests.support.accuracy import DTYPES, LIMITS, assert_close, in_float64, normal, with_gradients

pytestmark = pytest.mark.hopper


def joined(trees):
    return jax.tree.map(lambda *xs: np.concatenate(xs), *trees)


def draw(dtype, t, h=2, p=32, g=1, n=128, *, normalize=True):
    """Beta goes up to 2 in the second row. In the first it stays below 1, where the scans add little error."""
    delta = subject(h, p, g, n, normalize=normalize)
    operands = joined([delta.operands(1, t, dtype, states=1, seed=seed) for seed in range(2)])
    operands["beta"][0] /= operands["beta"].dtype.type(2)
    return operands


def check(operands, implementation, *, reference=REFERENCE, normalize=True, **options):
    """Compares every gradient with the exact one, and returns both. The first row must be as accurate as a scan."""
    rng = np.random.default_rng(2)
    x, state = operands["x"], operands["state"]
    # A larger cotangent of the state would let the last chunk's few sums decide the error of d_log_decay.
    n, states = state.shape[-1], (len(state) // len(x), *state.shape[1:])
    cotangents = joined([(normal(rng, row[None].shape, x.dtype), normal(rng, states, scale=n**-0.5)) for row in x])
    ours = with_gradients(lambda xs: OP(**xs, normalize=normalize, **options, implementation=implementation))
    exact = with_gradients(lambda xs: reference(**xs, normalize=normalize, **options))
    got = jax.tree.map(np.asarray, jax.jit(ours)(operands, cotangents)[1])
    want = in_float64(exact, operands, cotangents)[1]
    for name in got:
        assert_close({name: got[name]}, {name: want[name]}, limits(n)[x.dtype.name][2 if name == "log_decay" else 1])
    assert_close(*jax.tree.map(lambda each: each[0], (got, want)), LIMITS[x.dtype.name][1])
    return got, want


@pytest.mark.parametrize(
    ("dtype", "t", "h", "p", "g", "n", "normalize"),
    [
        ("bfloat16", 140, 4, 72, 2, 120, True),  # more jobs than the emulated card has blocks
        ("float16", 70, 2, 24, 1, 200, False),
        ("float32", 70, 2, 72, 1, 72, True),
    ],
)
def test_sizes(cuda, dtype, t, h, p, g, n, normalize):
    operands = draw(dtype, t, h, p, g, n, normalize=normalize)
    check(operands, cuda, reference=CHUNKED_REFERENCE, normalize=normalize, scale=-0.3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("h", "p", "g", "n"), [(16, 128, 8, 128), (8, 192, 8, 96), (24, 40, 8, 64), (8, 64, 8, 256)])
def test_several_jobs_a_block(cuda, dtype, h, p, g, n):
    check(draw(dtype, 1100, h, p, g, n), cuda, reference=CHUNKED_REFERENCE)


def test_packed_rows_have_unused_chunks_and_padding(cuda):
    real = (np.arange(200) >= 2) & (np.arange(200) < 130)
    operands = subject(2, 32, 2, 16).operands(1, 200, states=4, real=[real])
    got, _ = check(operands, cuda, offsets=np.array([2, 67, 67, 70, 130], np.int32), reverse=True)
    for name in ("q", "k", "beta", "log_decay"):
        assert not got[name][0, ~real].any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_beta_of_zero_and_decays_of_minus_infinity(cuda, dtype):
    operands, forgets = draw(dtype, 80, h=4), [5, 63, 64, 65, 79]
    operands["beta"][:, ::3] = 0
    operands["log_decay"][:, forgets] = -np.inf
    got, want = check(operands, cuda)
    assert_close(got["beta"][0, ::3], want["beta"][0, ::3], LIMITS[dtype][1])
    assert not got["log_decay"][:, forgets].any()


def test_fast_decays_keep_their_small_gradients(cuda):
    """They are e^-12 times the terms on the diagonal, which must therefore stay out of their sums."""
    operands = draw("float32", 70, n=16)
    operands["log_decay"][...] = -12
    check(operands, cuda)


def test_norms_of_any_size_in_float16(cuda):
    operands = draw("float16", 70)
    sizes = np.resize(np.array([0.001, 1, 30], np.float16), 70)
    operands["q"] *= sizes[::-1, None, None]
    operands["k"] *= sizes[:, None, None]
    got, want = check(operands, cuda)
    for first in range(3):
        alike = [{name: each[name][0, first::3] for name in "qk"} for each in (got, want)]
        assert_close(*alike, LIMITS["float16"][1])


def test_a_scale_of_zero(cuda):
    check(draw("float32", 20, n=16), cuda, scale=0.0)
