"""`mamba3_step` against its reference, with NaN in all padding and unused slots."""

import functools

import numpy as np
import pytest

from tests.mamba3.calls import STEP, step_operands
from tests.support.integers import INT_MAX, ints

gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)
check = functools.partial(STEP.check, gradients=False)
SEVERAL_PASSES = {"h": 1, "r": 3, "p": 36, "n": 132}  # of eight warps each


@pytest.mark.parametrize(
    ("t", "dtype", "state_dtype", "sizes"),
    [
        (1, "bfloat16", "float32", {"h": 9, "r": 4, "p": 64, "n": 128, "a": 32}),
        (3, "float32", "float32", {"h": 4, "g": 2, "r": 2, "p": 35, "n": 150, "a": 70}),
        (1, "float16", "float16", {"p": 72, "n": 128, "a": 64}),
        (1, "bfloat16", "bfloat16", {"r": 5, "p": 8, "n": 136, "a": 68}),
        (1, "float32", "float32", {"r": 3, "p": 7}),
        gpu(1, "bfloat16", "float32", {"r": 7, "p": 252, "n": 256, "a": 128}),
        gpu(1, "bfloat16", "float32", {"h": 300, "p": 64, "n": 128, "a": 32}),
        gpu(16, "float32", "float32", {"r": 8, "p": 256, "n": 256, "a": 128}),
        gpu(2, "float32", "float16", {"p": 1, "n": 2, "a": 1}),
    ],
)
def test_sizes(cuda, t, dtype, state_dtype, sizes):
    operands = step_operands(2, t, dtype, **sizes)
    operands["ssm_state"] = operands["ssm_state"].astype(state_dtype)
    check(operands, implementation=cuda)


def test_gradients():
    STEP.check(step_operands(1, 3, r=2), implementation="xla")


@pytest.mark.parametrize(("t", "sizes"), [(1, {}), (1, SEVERAL_PASSES), gpu(3, {}), gpu(3, SEVERAL_PASSES)])
def test_slots(cuda, t, sizes):
    read, write = ints([4, -1, 4, 9, INT_MAX, 2, 5, 1]), ints([0, 3, -1, -INT_MAX, 8, 2, INT_MAX, 6])
    lengths, reset = ints([t, t, 1, t, 0, t - 1, t, 0]), np.arange(8) == 6
    operands = step_operands(8, t, real=np.arange(t) < lengths[:, None], **sizes)
    for state in "conv_state", "ssm_state":
        operands[state][[0, 3, 5, 6, 7]] = np.nan
    check(operands, slots=(read, write), lengths=lengths, reset=reset, implementation=cuda)


@pytest.mark.parametrize(("t", "sizes"), [(4, {"r": 2}), (4, SEVERAL_PASSES), (1, {})])
def test_a_slot_for_each_token(implementation, t, sizes):
    ids = ints([[0, -1, 0, 1], [-1] * 4, [-1, -1, 7, 7], [0, 1, 2, 3]])[:, :t]
    write = ints(4 + np.arange(16).reshape(4, 4))
    write[0, 0], write[3, 1], write[3, 2] = 0, -1, INT_MAX
    operands = step_operands(4, t, states=20, real=ids >= 0, **sizes)
    check(operands, slots=(ints([0, 1, -1, 3]), write[:, :t]), segment_ids=ids, implementation=implementation)


def test_offsets_in_reverse(cuda):
    operands = step_operands(1, 6, states=5, real=[[False, True, True, True, True, False]])
    check(operands, offsets=ints([1, 1, 2, 3, 3, 5]), reverse=True, implementation=cuda)
