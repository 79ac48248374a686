"""Every sequence option, against the reference, with NaN in all padding and unused slots."""

import numpy as np
import pytest

from tests.support.integers import INT_MAX, ints

# Lengths that reach the kernels for a few tokens and those for many.
short_and_long = pytest.mark.parametrize("t", [3, 150])
both_ways = pytest.mark.parametrize("reverse", [False, True], ids=["forwards", "reverse"])


def segments(t):
    """Rows with gaps and repeated ids, with no real token, with leading padding, and with a segment for each token."""
    rng = np.random.default_rng(2)
    mixed = np.where(rng.random(t) < 0.2, -3, np.cumsum(rng.random(t) < 0.05) % 2)
    return ints([mixed, np.full(t, -1), np.where(np.arange(t) < t // 2, -1, 7), np.arange(t)])


def packing(t):
    """Offsets with padding at both ends, empty sequences, and borders inside chunks."""
    offsets = ints([1, 1, 2, t // 2, t // 2, t - 1])
    return offsets, (np.arange(t) >= offsets[0]) & (np.arange(t) < offsets[-1])


@pytest.mark.anywhere
@pytest.mark.parametrize(("t", "dtype"), [(1, "float16"), (3, "float32"), (150, "float32"), (150, "bfloat16")])
def test_state_and_reset(subject, implementation, t, dtype):
    operands = subject.operands(2, t, dtype, states=2)
    operands["state"][1] = np.nan
    subject.check(operands, reset=np.array([False, True]), implementation=implementation)


@short_and_long
@both_ways
def test_lengths(subject, implementation, t, reverse):
    lengths = ints([t - 1, 0, -INT_MAX, INT_MAX, 1, 64])
    operands = subject.operands(6, t, states=6, real=np.arange(t) < lengths[:, None])
    subject.check(operands, lengths=lengths, reverse=reverse, implementation=implementation)


@pytest.mark.parametrize(
    ("t", "dtype", "reverse"), [(5, "float32", True), (200, "float32", False), (200, "bfloat16", True)]
)
def test_segment_ids(subject, implementation, t, dtype, reverse):
    ids = segments(t)
    operands = subject.operands(4, t, dtype, states=4, real=ids >= 0)
    subject.check(operands, segment_ids=ids, reverse=reverse, implementation=implementation)


@pytest.mark.parametrize(
    ("t", "dtype", "reverse"), [(6, "float32", True), (200, "float32", True), (200, "float16", False)]
)
def test_offsets(subject, implementation, t, dtype, reverse):
    offsets, real = packing(t)
    operands = subject.operands(1, t, dtype, states=5, real=[real])
    reset = np.array([True, False, False, False, True])
    subject.check(operands, offsets=offsets, reset=reset, reverse=reverse, implementation=implementation)


@both_ways
def test_offsets_that_start_past_whole_chunks_and_pieces(subject, cuda, reverse):
    operands = subject.operands(1, 700, states=2, real=[np.arange(700) >= 600])
    subject.check(operands, offsets=ints([600, 695, 700]), reverse=reverse, implementation=cuda)


def test_many_offsets(subject, cuda):
    offsets = ints([0, *np.sort(np.random.default_rng(0).integers(200, 400, 40)), 700])
    subject.check(subject.operands(1, 700, states=41), offsets=offsets, implementation=cuda)


@short_and_long
def test_wild_offsets_without_a_state(subject, implementation, t):
    offsets = ints([-INT_MAX, 2, 1, -5, t - 1, INT_MAX, 0])
    subject.check(subject.operands(1, t), offsets=offsets, implementation=implementation)


@short_and_long
def test_slots(subject, implementation, t):
    read, write = ints([4, -1, 4, 9, INT_MAX, 2, 5, 1]), ints([0, 3, -1, -INT_MAX, 8, 2, INT_MAX, 6])
    lengths = ints([t, t, 1, t, 0, t - 1, t, 0])
    operands = subject.operands(8, t, states=8, real=np.arange(t) < lengths[:, None])
    operands["state"][[0, 3, 6, 7]] = np.nan
    subject.check(operands, slots=(read, write), lengths=lengths, gradients=False, implementation=implementation)


@pytest.mark.parametrize("t", [6, 150])
def test_slots_with_offsets(subject, implementation, t):
    offsets, real = packing(t)
    operands = subject.operands(1, t, "bfloat16", states=7, real=[real])
    options = {"slots": ints([6, 0, 2, -1, 3]), "reset": np.array([True, False, False, False, False])}
    subject.check(operands, offsets=offsets, **options, gradients=False, implementation=implementation)


@pytest.mark.parametrize("t", [1, 16])
def test_a_slot_for_each_token(subject, implementation, t):
    ids = segments(t)
    write = ints(4 + np.arange(4 * t).reshape(4, t))
    write[0, 0], write[3, 1::3], write[3, 2::3] = 0, -1, INT_MAX
    operands = subject.operands(4, t, states=4 + 4 * t, real=ids >= 0)
    slots = (ints([0, 1, -1, 3]), write)
    subject.check(operands, slots=slots, segment_ids=ids, gradients=False, implementation=implementation)


@short_and_long
def test_a_non_finite_token_spoils_only_its_sequence(subject, implementation, t):
    operands = subject.operands(1, t)
    for name in subject.token_names:
        operands[name][0, 1] = np.inf
    y, state = subject(operands, offsets=ints([0, 1, 2, t]), implementation=implementation)
    assert np.isfinite(np.delete(y[0], 1, axis=0)).all()
    assert np.isfinite(np.delete(state, 1, axis=0)).all()


@pytest.mark.parametrize(
    ("b", "t", "states", "options"),
    [
        (0, 4, 0, {}),
        (2, 0, 2, {"reset": np.array([False, True]), "segment_ids": ints([[], []])}),
        (1, 0, 2, {"offsets": ints([0, 0, 3])}),
        (1, 3, 0, {"offsets": ints([1])}),
        (1, 0, 3, {"slots": (ints([2]), ints([0])), "gradients": False}),
    ],
    ids=["no-rows", "no-tokens", "no-tokens-packed", "no-sequences", "no-tokens-pooled"],
)
def test_empty_axes(subject, implementation, b, t, states, options):
    subject.check(subject.operands(b, t, states=states), **options, implementation=implementation)
