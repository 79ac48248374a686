"""The emulator computes what a GPU would, and exposes the bugs that it claims to."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import emulator

BUGS = [
    *("none", "no_wait", "no_barrier", "unwritten_static", "unwritten_result", "read_past_end", "write_before_start"),
    *("write_operand", "past_shared_memory", "misaligned_copy", "misaligned_load", "divergent_shuffle"),
]
ROWS = np.arange(512, dtype=np.float32).reshape(2, 256)


@pytest.fixture(scope="module", autouse=True)
def probes():
    if reason := emulator.unavailable():
        pytest.skip(reason)
    for name, handler in emulator.load_folder(Path(__file__).resolve().parent / "probes").items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def call(name, operands, results, *, aliases=None, portable=False, **attributes):
    shapes = [jax.ShapeDtypeStruct(*result) for result in results.values()]
    names = {"operands": " ".join(operands) + " ", "results": " ".join(results) + " "}
    run = jax.ffi.ffi_call(f"probe_{name}", shapes, input_output_aliases=aliases)
    return [np.asarray(y) for y in run(*operands.values(), portable=portable, in_place="", **names, **attributes)]


def swap_halves(bug="none", **options):
    options = {"threads": 64, "shared_bytes": 1024} | options
    return call("swap_halves", {"x": ROWS}, {"y": (ROWS.shape, ROWS.dtype)}, bug=BUGS.index(bug), **options)[0]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_tiles_multiply_and_transpose(dtype):
    a, b = np.random.default_rng(0).normal(size=(2, 3, 64, 64)).astype(dtype)
    results = {"product": (a.shape, np.float32), "transposed": (a.shape, dtype)}
    product, transposed = call("product", {"a": a, "b": b}, results)
    np.testing.assert_allclose(product, a.astype(np.float64) @ b.astype(np.float64), atol=2e-5)
    np.testing.assert_array_equal(transposed, a.swapaxes(1, 2))


def test_shuffles_votes_and_barriers():
    x = np.random.default_rng(0).integers(100, size=(2, 128), dtype=np.int32)
    (y,) = call("collectives", {"x": x}, {"y": ((2, 128, 9), np.int32)})

    def over(width, f):
        runs = x.reshape(-1, width)
        return np.broadcast_to(f(runs).reshape(len(runs), -1), runs.shape).reshape(x.shape)

    expected = [
        over(32, lambda run: run.cumsum(1)),
        over(8, lambda run: run.sum(1)),
        over(16, lambda run: np.concatenate([run[:, 3:], run[:, 13:]], 1)),
        over(16, lambda run: run[:, 5]),
        over(32, lambda run: (run % 2).sum(1)),
        over(32, lambda run: run.max(1)),
        over(128, lambda run: (run % 2).sum(1)),
        over(64, lambda run: run[:, ::-1]),
        over(128, lambda run: run[:, ::-1]),
    ]
    np.testing.assert_array_equal(y, np.stack(expected, -1))


@pytest.mark.parametrize("aliases", [None, {0: 0}])
def test_a_correct_copy(aliases):
    np.testing.assert_array_equal(swap_halves(aliases=aliases), np.roll(ROWS, 128, 1))


def test_an_aliased_result_starts_as_its_operand():
    np.testing.assert_array_equal(swap_halves("unwritten_result", aliases={0: 0}), ROWS)


@pytest.mark.parametrize("bug", ["no_wait", "no_barrier", "unwritten_static", "unwritten_result"])
def test_what_is_not_written_yet_is_nan(bug):
    assert np.isnan(swap_halves(bug)).any(axis=1).all()


def test_warps_run_in_both_orders():
    early = np.isnan(swap_halves("no_barrier")).reshape(2, 2, 128).all(axis=2)
    assert early.tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("read_past_end", r"thread 63 of block 1: .* byte 2048 of the operand x, .*\s+at .*faulty.cu"),
        ("write_before_start", "wrote to byte -4 of the result y"),
        ("write_operand", "write to an operand, at byte 0 of the operand x"),
        ("past_shared_memory", "byte 1024 of the dynamic shared memory"),
        ("misaligned_copy", "misaligned cp.async at byte 4 of the operand x"),
        ("misaligned_load", "misaligned access at byte 8 of the operand x"),
        ("divergent_shuffle", r"deadlock.*\s+at .*faulty.cu"),
    ],
)
def test_faults_become_errors(bug, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        swap_halves(bug)
    np.testing.assert_array_equal(swap_halves(), np.roll(ROWS, 128, 1))


def test_launch_limits():
    np.testing.assert_array_equal(swap_halves(shared_bytes=227 * 1024), np.roll(ROWS, 128, 1))
    with pytest.raises(jax.errors.JaxRuntimeError, match="the card has 101376"):
        swap_halves(shared_bytes=100 * 1024, portable=True)
    with pytest.raises(jax.errors.JaxRuntimeError, match="1 to 1024 threads"):
        swap_halves(threads=1056)
