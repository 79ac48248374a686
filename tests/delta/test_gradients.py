"""The kernel that makes the gradients of q, k, beta and log_decay."""

import jax
import numpy as np
import pytest

from tests.delta.subject import REFERENCE, subject
from tests.support.accuracy import LIMITS, assert_close, in_float64, normal, with_gradients

pytestmark = pytest.mark.hopper


def both_gradients(delta, operands, implementation, **options):
    """The gradients that the kernels give, and the exact ones."""
    rng = np.random.default_rng(2)
    cotangents = tuple(normal(rng, operands[name].shape, operands[name].dtype) for name in ("x", "state"))
    ours = with_gradients(lambda operands: delta(operands, implementation=implementation, **options))
    exact = with_gradients(lambda operands: REFERENCE(**operands, **delta.options, **options))
    got = jax.tree.map(np.asarray, jax.jit(ours)(operands, cotangents)[1])
    return got, in_float64(exact, operands, cotangents)[1]


@pytest.mark.parametrize(
    ("dtype", "t", "h", "p", "g", "n", "normalize"),
    [
        ("bfloat16", 330, 4, 72, 2, 128, True),  # several jobs a block, so every stage is used again
        ("float16", 70, 3, 136, 1, 200, False),
        ("float32", 70, 2, 72, 1, 136, True),
    ],
)
def test_sizes(cuda, dtype, t, h, p, g, n, normalize):
    delta = subject(h, p, g, n, normalize=normalize)
    delta.check(delta.operands(1, t, dtype, states=1), scale=-0.3, implementation=cuda)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("h", "p", "g", "n"), [(16, 128, 8, 128), (8, 192, 8, 96), (24, 40, 8, 56), (8, 64, 8, 256)])
def test_sizes_with_many_jobs_a_block(cuda, dtype, h, p, g, n):
    delta = subject(h, p, g, n)
    delta.check(delta.operands(3, 1100, dtype, states=3), implementation=cuda)


def test_packed_rows_have_unused_chunks_and_padding(cuda):
    delta, offsets = subject(2, 8, 2, 8), np.array([2, 67, 67, 70, 200], np.int32)
    real = (np.arange(270) >= 2) & (np.arange(270) < 200)
    operands = delta.operands(1, 270, "bfloat16", states=4, real=[real])
    got, want = both_gradients(delta, operands, cuda, offsets=offsets, reverse=True)
    assert_close(got, want, LIMITS["bfloat16"][1])
    for name in delta.token_names:
        assert not got[name][0, ~real].any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_beta_of_zero_and_decays_of_minus_infinity(cuda, dtype):
    delta = subject(2, 16, 1, 16)
    operands = delta.operands(1, 130, dtype, states=1)
    forgets = [5, 63, 64, 65, 129]
    operands["beta"][:, ::3] = 0
    operands["log_decay"][:, forgets] = -np.inf
    got, want = both_gradients(delta, operands, cuda)
    assert_close(got, want, LIMITS[dtype][1])
    assert_close(got["beta"][:, ::3], want["beta"][:, ::3], LIMITS[dtype][1])
    assert not got["log_decay"][:, forgets].any()


def test_fast_decays_keep_their_small_gradients(cuda):
    """The gradients are e^-12 times the terms on the diagonal, which must therefore stay out of the sums."""
    delta = subject(2, 16, 1, 16)
    operands = delta.operands(1, 130, states=1)
    operands["log_decay"][...] = -12
    got, want = both_gradients(delta, operands, cuda)
    assert_close(got["log_decay"], want["log_decay"], LIMITS["float32"][1])


def test_norms_of_any_size_in_float16(cuda):
    delta = subject(2, 16, 1, 16)
    operands = delta.operands(1, 130, "float16", states=1)
    sizes = np.resize(np.array([0.01, 1, 100], np.float16), 130)
    operands["q"] *= sizes[::-1, None, None]
    operands["k"] *= sizes[:, None, None]
    got, want = both_gradients(delta, operands, cuda)
    for first in range(3):
        alike = [{name: each[name][:, first::3] for name in "qk"} for each in (got, want)]
        assert_close(*alike, LIMITS["float16"][1])


def test_a_scale_of_zero(cuda):
    delta = subject(2, 16, 1, 16)
    delta.check(delta.operands(1, 70, "bfloat16", states=1), scale=0.0, implementation=cuda)
