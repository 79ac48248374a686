"""The inverse and the chunk scans, over sizes, operands and ways of dividing the work."""

import jax
import numpy as np
import pytest

from tests.delta.subject import CHUNKED_REFERENCE, OP, subject
from tests.support.accuracy import assert_close, assert_matches, in_float64, normal, relative_error, with_gradients
from tests.support.cases import on_gpu
from tests.support.meshes import training

pytestmark = pytest.mark.hopper


@pytest.mark.parametrize(
    ("dtype", "b", "t", "h", "p", "g", "n"),
    [
        # The emulated card has four multiprocessors, so from five head slices on a block has two consumers.
        ("bfloat16", 1, 270, 3, 128, 1, 96),  # of one head
        ("float16", 1, 200, 3, 136, 1, 72),  # of one head or of two, and the last block has only one
        ("bfloat16", 2, 330, 3, 5, 1, 60),
        ("bfloat16", 1, 130, 1, 72, 1, 256),
        ("float32", 1, 70, 1, 65, 1, 136),
        on_gpu("bfloat16", 1, 3000, 4, 128, 2, 128),
        on_gpu("bfloat16", 5, 700, 16, 128, 8, 128),
        on_gpu("bfloat16", 5, 700, 12, 192, 4, 96),
        on_gpu("float16", 9, 700, 16, 64, 8, 64),
        on_gpu("float16", 3, 700, 4, 256, 2, 256),
    ],
)
def test_sizes(cuda, dtype, b, t, h, p, g, n):
    delta = subject(h, p, g, n, large=True)
    delta.check(delta.operands(b, t, dtype, states=b), implementation=cuda)


@pytest.mark.parametrize(
    ("dtype", "b", "n"),
    [
        ("bfloat16", 4, 128),
        ("bfloat16", 2, 3),
        on_gpu("float16", 4, 31),
        on_gpu("bfloat16", 32, 32),
        on_gpu("float16", 32, 64),
    ],
)
def test_errors_are_at_most_twice_those_of_rounding_the_normalized_keys(cuda, dtype, b, n):
    """That is the only rounding within jax-linear-attention's `jax.numpy` form, which is otherwise in float32.

    A few sums for each head decide the error of d_log_decay, so a ratio near the limit needs many rows to be typical.
    """

    def rounding(operands):
        wide = jax.tree.map(lambda x: x.astype("float32"), operands)
        for name in "qk":
            unit = wide[name] / jax.numpy.linalg.norm(wide[name], axis=-1, keepdims=True)
            wide[name] = unit.astype(dtype).astype("float32")
        y, state = CHUNKED_REFERENCE(**wide)
        return y.astype(dtype), state

    operands, rng = subject(4, 16, 2, n).operands(b, 150, dtype, states=b), np.random.default_rng(1)
    cotangents = normal(rng, operands["x"].shape, dtype), normal(rng, operands["state"].shape, scale=n**-0.5)
    want = in_float64(with_gradients(lambda xs: CHUNKED_REFERENCE(**xs, normalize=True)), operands, cotangents)

    def errors(f):
        program = jax.jit(with_gradients(f), compiler_options={"xla_allow_excess_precision": False})
        return jax.tree.map(relative_error, program(operands, cotangents), want)

    ratios = jax.tree.map(np.divide, errors(lambda xs: OP(**xs, normalize=True, implementation=cuda)), errors(rounding))
    assert all(ratio <= 2 for ratio in jax.tree.leaves(ratios)), ratios


@pytest.mark.parametrize(("dtype", "reverse"), [("bfloat16", False), ("float16", True)])
def test_documents_that_start_inside_chunks(cuda, dtype, reverse):
    ids = np.int32([np.repeat([0, -1, 0, 1, 2, -1], [30, 70, 34, 1, 140, 5]), np.full(280, -1)])
    delta = subject(3, 16, 1, 32)
    operands = delta.operands(2, 280, dtype, states=2, real=ids >= 0)
    delta.check(operands, segment_ids=ids, reverse=reverse, implementation=cuda)


def test_nan_stays_in_its_sequence(cuda):
    delta, offsets = subject(2, 8, 1, 32), np.int32([0, 70, 75, 75, 210])
    clean = delta.operands(1, 210, "bfloat16", states=4)
    spoiled = delta.operands(1, 210, "bfloat16", states=4, real=[np.arange(210) // 5 != 14])
    step = jax.jit(training(lambda operands: delta(operands, offsets=offsets, implementation=cuda)))

    def of_others(array):
        return np.delete(array, 1, 0) if len(array) == 4 else np.delete(array, range(70, 75), 1)

    assert_close(*(jax.tree.map(of_others, step(operands)) for operands in (spoiled, clean)), 0)


def test_a_pool_is_updated_in_place(cuda):
    delta, slots = subject(2, 8, 1, 32), (np.int32([2, 7, -1]), np.int32([2, 0, -1]))
    operands = delta.operands(3, 100, "bfloat16", states=4)
    operands["state"] = operands["state"].astype("bfloat16")
    delta.check(operands, slots=slots, gradients=False, implementation=cuda)


def test_the_state_alone_and_gradients_that_need_one_scan(cuda):
    delta = subject(2, 8, 1, 32)
    operands = delta.operands(1, 150, "bfloat16", states=1)
    fixed = {name: operands.pop(name) for name in ("q", "k", "beta", "log_decay")}

    def final(op):
        return lambda **arguments: op(**fixed, **arguments)[1]

    options = {"implementation": cuda, "limits": delta.limits, "sums": delta.sums, **delta.options}
    assert_matches(final(delta.op), final(delta.reference), operands, **options)


def test_the_gradient_of_v_where_beta_is_tiny(cuda):
    delta = subject(2, 8, 1, 32)
    operands = delta.operands(1, 100, "bfloat16", states=1)
    operands["beta"][:, 1::3], operands["beta"][:, 2::3] = 0, 1e-12

    def gradient(implementation):
        def total(x):
            return delta(operands | {"x": x}, implementation=implementation)[0].astype("float32").sum()

        return np.float32(jax.jit(jax.grad(total))(operands["x"]))

    got, want = gradient(cuda), gradient("xla")
    assert not got[:, 1::3].any()
    assert_close(got[:, 2::3], want[:, 2::3], delta.limits["bfloat16"][1])


def test_float16_does_not_overflow_at_a_key_of_zero(cuda):
    """That key's reciprocal norm is 1000, and so is a typical value."""
    delta = subject(2, 8, 1, 32)
    operands = delta.operands(1, 100, "float16", states=1)
    operands["x"] *= 1000
    operands["k"][:, ::7] = 0
    operands["k"][:, 1::7] *= 1e-4
    delta.check(operands, gradients=False, implementation=cuda)


def test_the_inverse_of_keys_that_are_nearly_parallel(cuda):
    """With beta near 2, the powers of this triangular matrix are huge, though its inverse is not."""
    delta = subject(1, 8, 1, 32, gated=False)
    operands = delta.operands(1, 130, states=1)
    operands["k"] = operands["k"][:, :1] + 0.1 * operands["k"]
    operands["beta"][:] = 1.9
    delta.check(operands, implementation=cuda)


def test_mixed_dtypes(cuda):
    delta = subject(2, 8, 1, 32)
    operands = delta.operands(1, 150, "bfloat16", states=1)
    others = {"beta": "float32", "log_decay": "float16", "state": "float16"}
    delta.check(operands | {name: operands[name].astype(dtype) for name, dtype in others.items()}, implementation=cuda)
