"""The errors for operands that do not fit together. Those of the sequence options are in tests/recurrent."""

import jax
import numpy as np
import pytest

from tests.delta.subject import SUBJECT, subject


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": ones(2, 5, 32)}, ValueError, r"q has shape \(2, 5, 32\), but must be \(b, t, g, n\)"),
        ({"k": ones(2, 5, 4, 32)}, ValueError, r"k has shape .* must be \(b, t, g, n\) = \(2, 5, 2, 32\)"),
        ({"k": np.ones((2, 5, 2, 16), np.int8)}, TypeError, "k has dtype int8. Cast it"),
        ({"x": ones(2, 4, 5, 16)}, ValueError, r"v has shape .* must be \(b, t, h, p\) = \(2, 5, h, p\)"),
        ({"x": ones(2, 5, 4, 0)}, ValueError, "v is .*, but p must be at least 1"),
        (dict.fromkeys("qk", ones(2, 5, 2, 0)), ValueError, "k is .*, but n must be at least 1"),
        (dict.fromkeys("qk", ones(2, 5, 3, 16)), ValueError, "k has 3 groups, .* 4 heads of v .* Use 1, 2 or 4"),
        ({"log_decay": ones(2, 5, 4, 16)}, ValueError, r"log_decay has shape .* must be \(b, t, h\) = \(2, 5, 4\)"),
        ({"beta": 0.5}, ValueError, r"beta has shape \(\), but must be \(b, t, h\)"),
        ({"beta": None}, TypeError, "beta is of type NoneType"),
        ({"state": ones(2, 4, 16, 8)}, ValueError, r"state has shape .* must be \(b, h, p, n\) = \(2, 4, 16, 32\)"),
        ({"scale": "auto"}, TypeError, "scale is 'auto', but must be a number"),
        ({"scale": float("nan")}, ValueError, "scale is nan, but must be finite"),
        ({"normalize": 1e-6}, TypeError, "normalize is 1e-06, but must be True or False"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=f"^gated_delta_rule: {message}"):
        SUBJECT.op(**SUBJECT.operands(2, 5) | changes)


def test_a_traced_scale():
    with pytest.raises(TypeError, match="scale is traced, but must be static"):
        jax.jit(lambda scale: SUBJECT(SUBJECT.operands(1, 2), scale=scale))(0.5)


@pytest.mark.parametrize("letter", "pn")
def test_a_size_past_the_limit_is_refused_by_the_kernels_alone(letter):
    large = subject(**{letter: 257})
    with pytest.raises(ValueError, match=f"^gated_delta_rule: .*{letter} is 257, past the kernels' limit of 256"):
        large(large.operands(1, 2), implementation="cuda")
    large.check(large.operands(1, 2), gradients=False, implementation="xla")
