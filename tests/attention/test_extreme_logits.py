"""Logits far outside the usual range, where the rounding of one product can overflow an exponential."""

import numpy as np
import pytest

from tests.attention.calls import arguments, assert_agrees

# Each kernel, and each way of adding up a row that is split among blocks.
KERNELS = {
    "prefill": {"past": [0], "t": 300, "c": 300},
    "one row's step": {"past": [299], "t": 1, "c": 300},
    "two rows' step": {"past": [299, 40], "t": 1, "c": 300},
    "with weights": {"past": [280], "t": 20, "c": 300, "return_weights": True},
}


def enlarged(kernel, size, *, dtype="bfloat16", negative=False, **options):
    """A call whose queries and keys are about `size`. With `negative`, all its scores are negative."""
    given = arguments(**KERNELS[kernel], h=1, g=1, dtype=dtype, **options)
    for x, sign in ((given["q"], -1), (given["k"], 1), (given["cache"].keys, 1)):
        x[...] = size * (sign * np.abs(np.float32(x)) if negative else np.float32(x))
    return given


def assert_finite_and_right(given, implementation):
    assert np.isfinite(np.float32(assert_agrees(given, implementation)[0])).all()


@pytest.mark.parametrize("kernel", KERNELS)
def test_huge_scores(implementation, kernel):
    for size in (1e3, 1e4, 1e6, 1e15):
        for negative in (False, True):
            assert_finite_and_right(enlarged(kernel, size, negative=negative), implementation)


def test_huge_scores_in_float16(implementation):
    """Its weights overflow at 2¹⁶, long before the exponential does."""
    for size in (4e3, 1e4):
        assert_finite_and_right(enlarged("prefill", size, dtype="float16"), implementation)


@pytest.mark.parametrize("kernel", ["prefill", "two rows' step", "with weights"])
def test_huge_sinks(implementation, kernel):
    for sink in (-3e38, -1e12, 1e12, 3e38):
        assert_finite_and_right(enlarged(kernel, 1e6, sinks=np.float32([sink])), implementation)


@pytest.mark.parametrize("kernel", ["prefill", "two rows' step"])
def test_a_huge_softcap(implementation, kernel):
    for size in (1, 1e6):
        assert_finite_and_right(enlarged(kernel, size, softcap=3e38), implementation)


def test_a_bias_at_the_ends_of_float32(implementation):
    """Additive masks are often the lowest float32. A query that has it at every key weighs them all alike."""
    bias = np.zeros((20, 300), np.float32)
    bias[0], bias[1, ::2], bias[2, 7] = np.finfo(np.float32).min, np.finfo(np.float32).min, np.finfo(np.float32).max
    assert_finite_and_right(enlarged("with weights", 1, bias=bias), implementation)
