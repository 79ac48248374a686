"""Extreme steps and sizes. The edge cases that `ssd` shares are in tests/recurrent/test_known_answers.py."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ssm
from jax_ssm._ops.scan import cuda as kernels
from tests.scan.subject import subject

HALVE = -math.log(2)


def test_softplus_is_accurate_however_small_it_is(implementation):
    dt = np.tile(np.linspace(-30, 30, 512, dtype=np.float32), (1, 5, 1))
    ones = np.ones((1, 5, 1), np.float32)
    A = np.zeros((512, 1), np.float32)
    y, _ = jax_ssm.selective_scan(np.ones_like(dt), dt, A, ones, ones, dt_softplus=True, implementation=implementation)
    np.testing.assert_allclose(y[0, 0], np.logaddexp(0, dt[0, 0].astype(np.float64)), rtol=3e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("t", [1, 5])
def test_more_rows_than_a_grid_axis_holds(cuda, t):
    scan = subject(d=8, n=4)
    scan.check(scan.operands(65_537, t, states=65_537), gradients=t > 1, implementation=cuda)


@pytest.mark.large
@pytest.mark.parametrize(("b", "t"), [(1, 2**20), (2**10, 2**10)], ids=["split", "whole"])
def test_past_2_to_the_31_elements(cuda, b, t):
    d, n = 2112, 16

    @jax.jit
    def last_tokens():
        ones, first = jnp.ones((b, t, d), jnp.bfloat16), jnp.broadcast_to(jnp.eye(1, n, dtype=jnp.bfloat16), (b, t, n))
        A = jnp.full((d, n), HALVE)
        y, pull = jax.vjp(
            lambda x, C: jax_ssm.selective_scan(x, ones, A, first, C, implementation=cuda)[0], ones, first
        )
        return [x[-1, -2:] for x in (y, *pull(ones))]

    y, d_x, d_C = (np.asarray(x, np.float32) for x in last_tokens())
    assert (y == 2).all()
    assert (d_x == [[1.5], [1]]).all()
    assert (d_C == 2 * d * np.eye(1, n)).all()


@pytest.mark.gpu
def test_chained_blocks_that_fill_the_card_give_the_bits_of_whole_rows(cuda, monkeypatch):
    scan, lengths = subject(d=2568, n=24), np.array([2100, 0, 1, 528, 529, 1500, 2099, 2100], np.int32)
    operands = scan.operands(8, 2100, "bfloat16", states=8)
    assert kernels._Plan.of(operands).forward_chain_length > 1

    def run():
        fresh = jax.jit(lambda operands, lengths: scan(operands, lengths=lengths, implementation=cuda))
        return jax.tree.map(np.float32, fresh(operands, lengths))

    chained = run()
    monkeypatch.setattr(kernels._Plan, "forward_chain_length", 1)
    jax.tree.map(np.testing.assert_array_equal, chained, run())
