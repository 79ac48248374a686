"""What `attention` refuses, and which implementation serves it."""

import warnings

import jax
import numpy as np
import pytest

import jax_ssm
from tests.flash_attention.calls import operands

ROWS = np.int32([3, 3])


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": zeros(2, 3, 4)}, ValueError, r"q has shape \(2, 3, 4\), but must be \(b, t, h, p\)"),
        ({"k": zeros(2, 4, 2, 16)}, ValueError, r"k has shape \(2, 4, 2, 16\), but must be .* = \(2, 3, g, 16\)"),
        ({"v": zeros(2, 3, 2, 8)}, ValueError, r"v has shape \(2, 3, 2, 8\), but must be .* = \(2, 3, 2, 16\)"),
        ({"k": zeros(2, 3, 3, 16), "v": zeros(2, 3, 3, 16)}, ValueError, "k has 3 groups, .* the 4 heads of q"),
        (operands(2, 3, 4, 2, 0), ValueError, "q is .* but p must be at least 1"),
        ({"v": np.zeros((2, 3, 2, 16), np.int32)}, TypeError, "v has dtype int32"),
        ({"causal": "no"}, TypeError, "causal is 'no'"),
        ({"scale": np.inf}, ValueError, "scale is inf"),
        ({"scale": 1e39}, ValueError, r"scale is 1e\+39"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"window": (2, 0)}, TypeError, r"window is \(2, 0\)"),
        ({"lengths": ROWS[:1]}, ValueError, r"lengths has shape \(1,\)"),
        ({"segment_ids": np.ones((2, 3), bool)}, TypeError, "segment_ids has dtype bool"),
        ({"offsets": ROWS}, ValueError, "offsets needs a batch of 1, but q has 2 rows"),
        ({"lengths": ROWS, "offsets": ROWS}, ValueError, "got lengths and offsets"),
        ({"offsets": ROWS, "time_axis_name": "time"}, ValueError, "offsets does not work with time_axis_name"),
        ({"time_axis_name": "time"}, ValueError, "time_axis_name is 'time'"),
        (operands(2, 3, dtype="float32") | {"implementation": "cudnn"}, ValueError, "implementation is 'cudnn'"),
        (operands(2, 3, p=12) | {"implementation": "cuda"}, ValueError, ".* the head size of q is 12"),
        (operands(2, 3, p=264) | {"implementation": "cuda"}, ValueError, ".* the head size of q is 264"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"^attention: {message}"):
        jax_ssm.attention(**operands(2, 3, 4, 2) | change)


@pytest.mark.parametrize("name", ["causal", "scale", "window"])
def test_static_options_cannot_be_traced(name):
    with pytest.raises(TypeError, match=f"^attention: {name} is traced"):
        jax.jit(jax_ssm.attention)(**operands(2, 3), **{name: 1})


@pytest.mark.parametrize("asked", [None, "cuda"])
def test_xla_serves_float32_without_a_warning(cuda_calls, asked):
    def op(xs):
        return jax_ssm.attention(**xs, implementation=asked)

    with warnings.catch_warnings(action="error"):
        assert cuda_calls(op, operands(2, 3, p=12, dtype="float32")) == []
        assert len(cuda_calls(op, operands(2, 3))) == 1


def test_a_head_size_that_the_kernels_lack_warns(cuda_calls):
    with pytest.warns(RuntimeWarning, match="the head size of q is 12"):
        assert cuda_calls(lambda xs: jax_ssm.attention(**xs), operands(2, 3, p=12)) == []
