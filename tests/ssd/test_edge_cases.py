"""Extreme sizes. The edge cases that `selective_scan` shares are in tests/recurrent/test_known_answers.py."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ssm
from tests.support.unit_scan import UnitScan


@pytest.mark.gpu
@pytest.mark.parametrize("t", [2, 17])
def test_more_rows_than_a_grid_s_second_axis_takes(cuda, t):
    scan = UnitScan("ssd", "bfloat16", 1, 1, cuda)
    (y, state), pull = jax.vjp(scan, scan.operands(t, b=65537))
    scan.assert_near(y[:, 1], 1.5)
    scan.assert_near(pull((jnp.ones_like(y), 0 * state))[0]["x"][:, -2].astype(jnp.float32), 1.5)


@pytest.mark.large
def test_more_elements_than_32_bits_can_count(cuda):
    t, h, p, n = 2**20, 68, 64, 16

    def last(x):
        unit = jnp.broadcast_to(jnp.arange(n) == 0, (1, t, 1, n)).astype(x.dtype)
        y, _ = jax_ssm.ssd(x, jnp.ones((1, t, h)), jnp.full(h, -math.log(2)), unit, unit, implementation=cuda)
        return y[0, -1].astype(jnp.float32).mean()

    y, d_x = jax.jit(jax.value_and_grad(last))(jnp.ones((1, t, h, p), jnp.bfloat16))
    assert y == 2
    np.testing.assert_allclose(np.float32(d_x[0, -2]) * h * p, 0.5, rtol=1e-2)
