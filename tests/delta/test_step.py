"""The kernel that serves `gated_delta_rule` for a few tokens. tests/recurrent has the options that all ops share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ssm
from tests.delta.subject import subject
from tests.support.integers import INT_MAX, ints


@pytest.mark.parametrize(
    ("t", "sizes", "dtype", "state_dtype"),
    [
        (1, (2, 128, 1, 128), "bfloat16", "float32"),
        (1, (3, 192, 3, 96), "float16", "float16"),
        (2, (1, 256, 1, 256), "float32", "float32"),
        (4, (4, 36, 2, 200), "bfloat16", "bfloat16"),
        (2, (3, 7, 1, 129), "float32", "bfloat16"),
        (1, (4, 1, 2, 1), "float32", "float32"),
    ],
)
def test_sizes_and_dtypes(cuda, t, sizes, dtype, state_dtype):
    case = subject(*sizes)
    operands = case.operands(2, t, dtype, states=2)
    operands["state"] = operands["state"].astype(jnp.dtype(state_dtype))
    case.check(operands, gradients=False, implementation=cuda)


def test_no_optional_operand(cuda):
    case = subject(normalize=False, gated=False)
    case.check(case.operands(2, 3), scale=0.7, gradients=False, implementation=cuda)


def test_no_decay_left_and_a_zero_key(cuda):
    case = subject()
    operands = case.operands(2, 4, states=2)
    operands["log_decay"][0, 1], operands["k"][1, 2] = -np.inf, 0
    case.check(operands, gradients=False, implementation=cuda)


def test_one_token_with_wild_slots(cuda):
    read, write = ints([4, -1, 4, 9, INT_MAX, 2, 5, 1, 8]), ints([0, 3, -1, -INT_MAX, 7, 2, INT_MAX, 6, 8])
    lengths = ints([1, INT_MAX, 1, 1, 0, 1, 1, -INT_MAX, 0])
    case = subject()
    operands = case.operands(9, 1, states=9, real=lengths[:, None] > 0)
    operands["state"][[0, 3, 6, 7]] = np.nan
    case.check(operands, slots=(read, write), lengths=lengths, gradients=False, implementation=cuda)


def test_a_token_is_one_call(cuda_calls):
    case = subject()
    (call,) = cuda_calls(lambda operands: case(operands), case.operands(2, 1, states=2))
    assert "jax_ssm_delta_recurrent" in call


@pytest.mark.large
def test_a_slot_past_32_bit_offsets(cuda):
    h, p, n, last = 8, 64, 128, 2**16
    ones, unit = jnp.ones((1, 1, h, p), jnp.bfloat16), jnp.eye(1, n, dtype=jnp.bfloat16)[None, None]
    rule = functools.partial(jax_ssm.gated_delta_rule, unit, unit, ones, None, ones[..., 0] / 2, scale=1.0)
    step = jax.jit(lambda pool: rule(state=pool, slots=ints([last]), implementation=cuda), donate_argnums=0)
    y, pool = step(step(jnp.zeros((last + 1, h, p, n), jnp.bfloat16))[1])
    assert (y == 0.75).all()
    assert (pool[last, ..., 0] == 0.75).all()
    assert not pool[0].any()
