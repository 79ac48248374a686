"""Narrow matrices share their products, given enough rows."""

import jax
import numpy as np
import pytest

from jax_ssm._ops.project.api import project
from tests.support.accuracy import assert_close, in_float64, normal, with_gradients


@pytest.mark.parametrize(("t", "products"), [(9, 2), (3, 4)])
def test_narrow_matrices_beside_a_wide_one(t, products):
    rng, widths = np.random.default_rng(0), (4, 40, 3, 1)
    operands = normal(rng, (2, t, 32)), [normal(rng, (32, width)) for width in widths]
    cotangents = [normal(rng, (2, t, width)) for width in widths]
    lowered = jax.jit(with_gradients(lambda each: project(*each, implementation="xla"))).lower(operands, cotangents)
    want = in_float64(with_gradients(lambda each: [each[0] @ kernel for kernel in each[1]]), operands, cotangents)
    assert_close(lowered.compile()(operands, cotangents), want, 1e-5)
    assert lowered.as_text().count("stablehlo.dot_general") == 3 * products
