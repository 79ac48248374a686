"""Each matrix gets its own product and gradient, whether or not the narrow ones are joined for many rows."""

import jax
import numpy as np
import pytest

from jax_ssm._ops.project.api import project
from tests.support.accuracy import assert_close, in_float64, normal, with_gradients


@pytest.mark.parametrize("t", [9, 3])
def test_narrow_matrices_beside_a_wide_one(t):
    rng, widths = np.random.default_rng(0), (4, 40, 3, 1)
    operands = normal(rng, (2, t, 32)), [normal(rng, (32, width)) for width in widths]
    cotangents = [normal(rng, (2, t, width)) for width in widths]
    got = jax.jit(with_gradients(lambda each: project(*each, implementation="xla")))(operands, cotangents)
    want = in_float64(with_gradients(lambda each: [each[0] @ kernel for kernel in each[1]]), operands, cotangents)
    assert_close(got, want, 1e-5)
