"""The kernel that serves `ssd` for a few tokens. tests/recurrent has the sequence options that all ops share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ssm
from tests.ssd.subject import subject
from tests.support.accuracy import normal
from tests.support.integers import INT_MAX, ints


@pytest.mark.parametrize(
    ("t", "sizes", "dtype", "state_dtype"),
    [
        (1, (2, 64, 1, 128), "bfloat16", "float32"),
        (1, (6, 80, 2, 64), "bfloat16", "bfloat16"),
        (1, (3, 24, 3, 96), "float16", "float16"),
        (1, (1, 256, 1, 256), "float32", "float32"),
        (4, (4, 36, 2, 200), "bfloat16", "bfloat16"),
        (3, (2, 132, 1, 20), "float16", "float32"),
        (2, (3, 7, 1, 129), "float32", "bfloat16"),
        (1, (2, 8, 1, 8), "bfloat16", "float16"),
        (1, (4, 1, 2, 1), "float32", "float32"),
    ],
)
def test_sizes_and_dtypes(cuda, t, sizes, dtype, state_dtype):
    case = subject(*sizes)
    operands = case.operands(2, t, dtype, states=2)
    operands["state"] = operands["state"].astype(jnp.dtype(state_dtype))
    case.check(operands, gradients=False, implementation=cuda)


@pytest.mark.parametrize(("t", "dtype"), [(1, "float32"), (1, "float16"), (2, "float32")])
def test_weights_for_each_token_and_row(cuda, t, dtype):
    case, rng = subject(), np.random.default_rng(3)
    operands = case.operands(3, t, states=3)
    operands |= {"A": -np.abs(normal(rng, (3, t, 4), dtype)), "D": normal(rng, (4, 16), dtype)}
    case.check(operands, dt_limit=(0.05, 0.3), gradients=False, implementation=cuda)


def test_no_optional_operand(cuda):
    case = subject()
    operands = {name: x for name, x in case.operands(2, 1).items() if name in ("x", "dt", "A", "B", "C")}
    case.check(operands, gradients=False, implementation=cuda)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_token_with_wild_slots(cuda, dtype):
    read, write = ints([4, -1, 4, 9, INT_MAX, 2, 5, 1, 8]), ints([0, 3, -1, -INT_MAX, 7, 2, INT_MAX, 6, 8])
    lengths = ints([1, INT_MAX, 1, 1, 0, 1, 1, -INT_MAX, 0])
    case = subject()
    operands = case.operands(9, 1, dtype, states=9, real=lengths[:, None] > 0)
    operands["state"] = operands["state"].astype(jnp.dtype(dtype))
    operands["state"][[0, 3, 6, 7]] = np.nan
    case.check(operands, slots=(read, write), lengths=lengths, gradients=False, implementation=cuda)


def test_one_token_among_several_sequences(cuda):
    case = subject()
    case.check(case.operands(1, 1, states=3), offsets=ints([0, 0, 1, 1]), gradients=False, implementation=cuda)


def test_a_pool_that_is_only_read_is_unchanged(cuda):
    case, slots = subject(), ints([2, 0])
    operands = case.operands(2, 1, states=3)
    want, _ = case.check(operands, slots=slots, gradients=False, implementation=cuda)
    on_device = jax.tree.map(jnp.array, operands)
    np.testing.assert_array_equal(jax.jit(lambda xs: case(xs, slots=slots, implementation=cuda)[0])(on_device), want)
    np.testing.assert_array_equal(on_device["state"], operands["state"])


def test_a_token_is_one_call(cuda_calls):
    case = subject()
    (call,) = cuda_calls(lambda operands: case(operands), case.operands(2, 1, states=2))
    assert "jax_ssm_ssd_step" in call


@pytest.mark.large
def test_a_slot_past_32_bit_offsets(cuda):
    h, p, n, last = 8, 64, 128, 2**16
    ones, unit = jnp.ones((1, 1, h, p), jnp.bfloat16), jnp.eye(1, n, dtype=jnp.bfloat16)[None, None]
    scan = functools.partial(jax_ssm.ssd, ones, ones[..., 0], jnp.zeros(h), unit, unit, implementation=cuda)
    step = jax.jit(lambda pool: scan(state=pool, slots=ints([last])), donate_argnums=0)
    y, pool = step(step(jnp.zeros((last + 1, h, p, n), jnp.bfloat16))[1])
    assert (y == 2).all()
    assert (pool[last, ..., 0] == 2).all()
    assert not pool[0].any()
