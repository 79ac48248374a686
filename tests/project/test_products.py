"""Narrow matrices share their derivative's products."""

import jax
import numpy as np

from jax_ssm._ops.project.api import project
from tests.support.accuracy import assert_close, in_float64, normal, with_gradients


def test_gradients_of_narrow_matrices_beside_a_wide_one():
    rng, widths = np.random.default_rng(0), (4, 40, 3, 1)
    operands = normal(rng, (2, 9, 32)), [normal(rng, (32, width)) for width in widths]
    cotangents = [normal(rng, (2, 9, width)) for width in widths]
    lowered = jax.jit(with_gradients(lambda each: project(*each))).lower(operands, cotangents)
    want = in_float64(with_gradients(lambda each: [each[0] @ kernel for kernel in each[1]]), operands, cotangents)
    assert_close(lowered.compile()(operands, cotangents), want, 1e-5)
    assert lowered.as_text().count("stablehlo.dot_general") == 4 + 2 * 2
