"""What holds of any causal recurrence, checked without the reference."""

import functools
import itertools

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.accuracy import assert_close, with_gradients

T = 140
seeded = settings(
    max_examples=6, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
cuts = st.lists(st.integers(0, T), min_size=3, max_size=3).map(lambda cuts: np.array([0, *sorted(cuts), T], np.int32))


def shifted(subject, operands, start):
    return operands | {name: np.roll(operands[name], -start, axis=1) for name in subject.token_names}


def test_any_split_equals_the_whole_and_packed_equals_separate(subject, implementation):
    call = jax.jit(functools.partial(subject, implementation=implementation))
    operands = subject.operands(1, T)
    whole, zero = call(operands), np.zeros((1, *subject.state_shape), np.float32)

    def piece(begin, end, state):
        y, state = call(shifted(subject, operands, begin), state=state, lengths=np.array([end - begin], np.int32))
        return np.asarray(y)[:, : end - begin], state

    @seeded
    @given(cuts)
    def check(cuts):
        state, ys = zero, []
        for bounds in itertools.pairwise(cuts):
            y, state = piece(*bounds, state)
            ys.append(y)
        assert_close((np.concatenate(ys, axis=1), state), whole, 1e-5)

        ys, states = zip(*(piece(*bounds, zero) for bounds in itertools.pairwise(cuts)), strict=True)
        separate = np.concatenate(ys, axis=1), np.concatenate(states)
        assert_close(call(operands, offsets=cuts), separate, 1e-5)
        ids = np.searchsorted(cuts, np.arange(T), side="right")[None].astype(np.int32)
        assert_close(call(operands, segment_ids=ids)[0], separate[0], 1e-5)

    check()


def test_the_future_never_changes_the_past(subject, implementation):
    call = jax.jit(functools.partial(subject, implementation=implementation))
    operands, others = subject.operands(1, T), subject.operands(1, T, seed=1)
    y = np.asarray(call(operands)[0])

    @seeded
    @given(st.integers(1, T - 1))
    def check(now):
        changed = {
            name: np.concatenate([operands[name][:, :now], others[name][:, now:]], 1) for name in subject.token_names
        }
        np.testing.assert_array_equal(call(operands | changed)[0][:, :now], y[:, :now])

    check()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_continuing_from_a_state(subject, implementation, dtype):
    operands, state, ys = subject.operands(1, 300, dtype), None, []
    for begin, end in [(0, 1), (1, 3), (3, 258), (258, 300)]:
        piece = operands | {name: operands[name][:, begin:end] for name in subject.token_names}
        y, state = subject(piece, state=state, implementation=implementation)
        ys.append(y)
    # The whole runs in float32, so that only one side of the comparison has 16-bit errors.
    whole = subject(jax.tree.map(np.float32, operands), implementation=implementation)
    assert_close((np.concatenate(ys, axis=1), state), whole, subject.limits[dtype][0])


def test_gradients_have_the_same_bits_on_every_run(subject, cuda):
    operands = subject.operands(3, 300, "bfloat16", states=3)
    cotangents = subject(operands, implementation=cuda)
    call = jax.jit(with_gradients(functools.partial(subject, implementation=cuda)))
    jax.tree.map(np.testing.assert_array_equal, call(operands, cotangents), call(operands, cotangents))
