"""`mixer_step` against the references of the two ops that it joins."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ssm import reference
from jax_ssm._ops.mamba2_step.api import Backlog, backlog_width, mixer_step
from tests.support.accuracy import assert_close, assert_matches, normal
from tests.support.integers import INT_MAX, ints


def two_ops(x, dt, A_log, B, C, *, conv_kernels, conv_state, ssm_state, conv_biases=None, **options):
    (b, t, h, p), (g, n) = x.shape, B.shape[2:]
    scan_only = {name: options.pop(name, None) for name in ("D", "dt_bias", "dt_limit")}

    def joined(x, B, C):
        parts = [x, jnp.repeat(B, h // g, axis=-2), jnp.repeat(C, h // g, axis=-2)]
        return jnp.concatenate(parts, axis=-1).reshape(*x.shape[:-2], h * (p + 2 * n))

    weights = joined(*conv_kernels), conv_biases and joined(*conv_biases)
    windows = conv_state.reshape(*conv_state.shape[:2], h * (p + 2 * n))
    mixed, windows = reference.causal_conv1d(joined(x, B, C), *weights, activation="silu", state=windows, **options)
    x, B, C = jnp.split(mixed.reshape(b, t, h, p + 2 * n), [p, p + n], axis=-1)
    y, state = reference.ssd(x, dt, -jnp.exp(A_log), B, C, dt_softplus=True, state=ssm_state, **scan_only, **options)
    return y, windows.reshape(conv_state.shape), state


def random_operands(b, t, m, sizes=(4, 8, 2, 16), k=4, dtype="float32", state_dtype="float32", real=None):
    """With NaN wherever `real` is false."""
    (h, p, g, n), rng = sizes, np.random.default_rng(0)
    parts = {"x": (h, p), "B": (g, n), "C": (g, n)}
    tokens = {name: normal(rng, (b, t, *shape), dtype) for name, shape in (parts | {"dt": (h,)}).items()}
    if real is not None:
        for x in tokens.values():
            x[~np.asarray(real)] = np.nan
    return tokens | {
        "conv_kernels": [normal(rng, (k, *shape), dtype, 0.5) for shape in parts.values()],
        "conv_biases": [normal(rng, shape, dtype) for shape in parts.values()],
        "A_log": normal(rng, h),
        "D": normal(rng, h),
        "dt_bias": normal(rng, h) - 2,
        "conv_state": normal(rng, (m, k - 1, h, p + 2 * n), dtype),
        "ssm_state": normal(rng, (m, h, p, n), state_dtype),
    }


check = functools.partial(assert_matches, mixer_step, two_ops, gradients=False)


@pytest.mark.parametrize(
    ("t", "sizes", "k", "dtype", "state_dtype"),
    [
        (1, (2, 64, 1, 128), 4, "bfloat16", "float32"),
        (1, (6, 80, 2, 64), 2, "bfloat16", "bfloat16"),
        (1, (2, 128, 1, 256), 4, "float16", "float32"),
        (1, (1, 256, 1, 256), 3, "float32", "float32"),
        (5, (2, 200, 2, 136), 4, "float16", "float16"),
        (9, (3, 7, 1, 5), 8, "float32", "float32"),
        (2, (2, 8, 1, 8), 1, "float32", "bfloat16"),
    ],
)
def test_sizes_and_dtypes(cuda, t, sizes, k, dtype, state_dtype):
    check(random_operands(2, t, 2, sizes, k, dtype, state_dtype), implementation=cuda)


def test_mixed_dtypes(implementation):
    operands = random_operands(2, 1, 2)
    operands["x"], operands["A_log"] = operands["x"].astype(jnp.bfloat16), operands["A_log"].astype(jnp.float16)
    operands["B"], operands["C"] = (operands[name].astype(jnp.bfloat16) for name in "BC")
    check(operands, implementation=implementation)


def test_optional_operands(implementation):
    operands = random_operands(2, 1, 2)
    del operands["conv_biases"], operands["dt_bias"]
    operands["D"] = normal(np.random.default_rng(1), (4, 8))
    check(operands, dt_limit=(0.4, 0.9), implementation=implementation)


@pytest.mark.parametrize("t", [1, 5])
def test_wild_slots_and_lengths(implementation, t):
    read, write = ints([4, -1, 4, 9, INT_MAX, 2, 5, 1, 8]), ints([0, 3, -1, -INT_MAX, 7, 2, INT_MAX, 6, 8])
    lengths = ints([t, INT_MAX, 1, t, 0, 2, t, -INT_MAX, 0])
    operands = random_operands(9, t, 9, real=np.arange(t) < lengths[:, None])
    for name in ("conv_state", "ssm_state"):
        operands[name][[0, 3, 5, 6, 7]] = np.nan
    check(operands, slots=(read, write), lengths=lengths, reset=read == 5, implementation=implementation)


def test_segments_in_reverse(implementation):
    ids = ints([[0, 0, -1, 0, 1, 1], [-1] * 6, [3, 4, 4, 4, 4, -1]])
    check(random_operands(3, 6, 3, real=ids >= 0), segment_ids=ids, reverse=True, implementation=implementation)


def test_offsets(implementation):
    operands = random_operands(1, 9, 4, real=[[False] + [True] * 7 + [False]])
    check(operands, offsets=ints([1, 2, 2, 7, 8]), implementation=implementation)


@pytest.mark.parametrize(("t", "sizes"), [(1, (4, 8, 2, 16)), (3, (1, 160, 1, 128))], ids=["token", "two-passes"])
def test_a_slot_for_each_token(implementation, t, sizes):
    # The first token overwrites the slot that its row started from.
    read, write = ints([0, 1, 2]), ints([[0, 3, 4], [-1, INT_MAX, 5], [6, 7, 8]])[:, :t]
    lengths = ints([t, t, t - 1])
    operands = random_operands(3, t, 9, sizes, real=np.arange(t) < lengths[:, None])
    check(operands, slots=(read, write), lengths=lengths, implementation=implementation)


def test_gradients(implementation):
    check(random_operands(2, 3, 2), gradients=True, implementation=implementation)


def test_donated_pools_are_not_copied(cuda):
    operands = random_operands(2, 1, 512)
    pools = {name: operands.pop(name) for name in ("conv_state", "ssm_state")}

    def step(operands, pools):
        return mixer_step(**operands, **pools, slots=ints([7, 3]), implementation=cuda)

    memory = jax.jit(step, donate_argnums=1).lower(operands, pools).compile().memory_analysis()
    assert memory.alias_size_in_bytes == sum(pool.nbytes for pool in pools.values())
    assert memory.temp_size_in_bytes < pools["conv_state"].nbytes // 8


def test_a_window_past_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"^mixer_step: .* k is 9"):
        mixer_step(**random_operands(1, 1, 1, k=9), implementation="cuda")


@pytest.mark.parametrize(
    ("sizes", "k", "dtype"),
    [((2, 64, 1, 128), 4, "bfloat16"), ((4, 8, 2, 24), 2, "float32"), ((1, 40, 1, 256), 3, "float16")],
)
def test_a_backlog_saves_writes_and_gives_the_same_states(sizes, k, dtype, cuda):
    (h, p, _, n), step = sizes, jax.jit(functools.partial(mixer_step, implementation=cuda))
    operands = random_operands(4, 8, 5, sizes, k, dtype)
    tokens = {name: operands.pop(name) for name in ("x", "dt", "B", "C")}
    want = got = first = operands.pop("conv_state"), operands.pop("ssm_state")
    entries, behind = np.full((4, h, 7, backlog_width(p, n)), np.nan, tokens["x"].dtype), np.zeros(4, np.int32)
    for i in range(8):
        # The rows: one fills its backlog, one moves to another slot at step 3, one ends after step 4, and one is idle.
        read, write = ints([4, 0 if i <= 3 else 2, 1 if i <= 4 else -1, -1]), ints([4, 0 if i < 3 else 2, 1, -1])
        write = np.where(np.asarray(read) < 0, read, write)
        defers = np.array([i < 7, i not in (2, 3, 7), i < 4, False])
        call = operands | {name: x[:, i : i + 1] for name, x in tokens.items()}
        empty = np.array([i in (4, 7), i == 6, False, True])  # at a step that defers, and at one that catches up
        call |= {"slots": (read, write), "lengths": ((np.asarray(read) >= 0) & ~empty).astype(np.int32)}
        want_y, *want = step(**call, conv_state=want[0], ssm_state=want[1])
        y, *got, entries = step(**call, conv_state=got[0], ssm_state=got[1], backlog=Backlog(entries, behind, defers))
        behind = np.where(defers, behind + 1, 0).astype(np.int32)
        assert_close(y, want_y, 2 * float(jnp.finfo(y.dtype).eps) + 1e-6)  # its sums have another order
        assert np.array_equal(np.asarray(got[1])[4], first[1][4]) == (i < 7)
    jax.tree.map(np.testing.assert_array_equal, got, want)

    wild = Backlog(entries, np.int32([INT_MAX, -5, 8, 7]), np.ones(4, bool))  # stays within the entries
    assert step(**call, conv_state=got[0], ssm_state=got[1], backlog=wild)[3].shape == entries.shape
