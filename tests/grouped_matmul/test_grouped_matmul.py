"""`grouped_matmul` against its reference, and the rows and weights that it must not read."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ssm import grouped_matmul, reference
from tests.support.accuracy import DTYPES, assert_close, assert_matches, normal, with_gradients

MOST = 2**31 - 1


def operands(rows, groups, inputs, outputs, dtype="bfloat16"):
    rng = np.random.default_rng(0)
    return {"x": normal(rng, (rows, inputs), dtype), "weights": normal(rng, (groups, inputs, outputs), dtype)}


def check(given, sizes, implementation):
    options = {"group_sizes": np.int32(sizes), "implementation": implementation}
    return assert_matches(grouped_matmul, reference.grouped_matmul, given, **options)


def both_passes(given, sizes, d_y, implementation):
    def call(given, sizes, d_y):
        f = partial(grouped_matmul, group_sizes=sizes, implementation=implementation)
        return with_gradients(lambda given: f(**given))(given, d_y)

    return jax.tree.map(np.asarray, jax.jit(call)(given, np.int32(sizes), d_y))


def test_the_reference_is_ragged_dot():
    given, sizes = operands(9, 4, 3, 5, "float32"), np.int32([2, 0, 4, 1])
    want = jax.lax.ragged_dot(given["x"], given["weights"], sizes, precision="highest")
    assert_close(reference.grouped_matmul(**given, group_sizes=sizes), want, 1e-6)


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(implementation, dtype):
    check(operands(90, 3, 72, 136, dtype), [17, 0, 70], implementation)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("sizes", "inputs", "outputs"),
    [
        ([1], 1, 1),
        ([3, 130, 0], 20, 67),  # no row is aligned
        ([0, 430], 8, 328),
        ([5, 2], 328, 16),
        ([*range(3, 208, 16), 208], 8, 8),  # each height of tile
        ([0, 0, 1] * 400, 8, 8),
        ([2, 1], 8, 4360),  # two bands of tiles
        pytest.param([700, 0, 1, 2500, 209, 416, 417], 1096, 2312, marks=pytest.mark.gpu),
        pytest.param([*range(0, 420, 7)], 520, 264, marks=pytest.mark.gpu),
        pytest.param([300, 333], 4099, 515, marks=pytest.mark.gpu),
    ],
    ids=lambda value: str(sum(value) if isinstance(value, list) else value),
)
def test_sizes(implementation, sizes, inputs, outputs):
    check(operands(sum(sizes), len(sizes), inputs, outputs), sizes, implementation)


@pytest.mark.hopper
def test_wild_sizes_are_clipped(implementation):
    given = operands(40, 4, 8, 16)
    d_y = normal(np.random.default_rng(1), (40, 16), "bfloat16")
    for wild, tame in [
        ([-5, 7, -MOST - 1, 9], [0, 7, 0, 9]),
        ([30, 30, 30, 30], [30, 10, 0, 0]),
        ([3, MOST, MOST, 5], [3, 37, 0, 0]),
        ([-1, -1, -1, -1], [0, 0, 0, 0]),
    ]:
        check(given, wild, implementation)
        got, want = (both_passes(given, sizes, d_y, implementation) for sizes in (wild, tame))
        jax.tree.map(np.testing.assert_array_equal, got, want)


@pytest.mark.hopper
@pytest.mark.parametrize("sizes", [[0, 5, 0], [0, 0, 0]], ids=str)
def test_nan_in_unused_weights_and_rows_is_not_read(implementation, sizes):
    clean, used = operands(260, 3, 8, 16), sum(sizes)
    d_y = normal(np.random.default_rng(1), (260, 16), "bfloat16")
    want = both_passes(clean, sizes, d_y, implementation)
    clean["x"][used:] = d_y[used:] = clean["weights"][np.equal(sizes, 0)] = np.nan
    y, gradients = got = both_passes(clean, sizes, d_y, implementation)
    jax.tree.map(np.testing.assert_array_equal, got, want)
    assert not any(each.any() for each in (y[used:], gradients["x"][used:], gradients["weights"][np.equal(sizes, 0)]))


@pytest.mark.hopper
def test_nan_stays_in_its_group(implementation):
    given, sizes = operands(260, 3, 8, 16), [7, 3, 250]
    d_y = normal(np.random.default_rng(1), (260, 16), "bfloat16")
    y, gradients = both_passes(given, sizes, d_y, implementation)
    given["x"][7:10] = d_y[7:10] = given["weights"][1] = np.nan
    want = jax.tree.map(np.copy, (y, gradients))
    want[0][7:10] = want[1]["x"][7:10] = want[1]["weights"][1] = np.nan
    assert_close(both_passes(given, sizes, d_y, implementation), want, 0)


def test_float32_weights_are_cast_and_get_a_float32_gradient(implementation):
    given = operands(40, 4, 8, 16)
    check(given | {"weights": given["weights"].astype(np.float32)}, [4, 20, 0, 16], implementation)


@pytest.mark.parametrize("shape", [(0, 2, 8, 8), (3, 2, 0, 8), (3, 2, 8, 0)], ids=str)
def test_empty_axes(implementation, shape):
    d_y = np.ones((shape[0], shape[3]), jnp.bfloat16)
    y, gradients = both_passes(operands(*shape), [1, 2], d_y, implementation)
    assert y.shape == d_y.shape
    assert not any(each.any() for each in (y, *gradients.values()))


@pytest.mark.gpu
@pytest.mark.hopper
def test_every_run_gives_the_same_bits(implementation):
    given, sizes = operands(6000, 16, 512, 768), np.random.default_rng(0).multinomial(6000, np.ones(16) / 16)
    d_y = normal(np.random.default_rng(1), (6000, 768), "bfloat16")
    jax.tree.map(np.testing.assert_array_equal, *(both_passes(given, sizes, d_y, implementation) for _ in range(2)))


@pytest.mark.large
@pytest.mark.hopper
@pytest.mark.parametrize(("rows", "groups", "width"), [(2**23 + 256, 2**15 + 1, 256)])
def test_past_2_to_the_31_elements(cuda, rows, groups, width):
    @jax.jit
    def last_of_each():
        x, weights = jnp.ones((rows, width), jnp.bfloat16), jnp.ones((groups, width, width), jnp.bfloat16)
        given = {"x": x.at[-1].set(2), "weights": weights.at[-1].set(3)}
        f = partial(grouped_matmul, group_sizes=jnp.full(groups, width), implementation=cuda)
        y, gradients = with_gradients(lambda given: f(**given))(given, x.at[-1].set(0))
        return y[-1, -1], gradients["x"][-2, -1], gradients["weights"][-1, -1, -1]

    assert [float(each) for each in last_of_each()] == [6 * width, 3 * width, width - 1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((1, 4, 8), "f")}, ValueError, r"x has shape \(1, 4, 8\), but must be \(rows, in\)"),
        ({"weights": np.ones((2, 3, 8), "f")}, ValueError, r"weights has shape .* = \(e, 8, out\)"),
        ({"weights": np.ones((0, 8, 3), "f")}, ValueError, "e must be at least 1"),
        ({"weights": np.ones((2, 8, 3), np.int8)}, TypeError, "weights has dtype int8. Cast it"),
        ({"group_sizes": [1, 2, 1]}, ValueError, r"group_sizes has shape \(3,\), but must be \(e,\) = \(2,\)"),
        ({"group_sizes": [1.0, 3.0]}, TypeError, "group_sizes has dtype float32. Cast it to int32"),
        ({"group_sizes": [1, 2**40]}, ValueError, "group_sizes holds 1099511627776"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=f"grouped_matmul: .*{message}"):
        grouped_matmul(**operands(4, 2, 8, 3) | {"group_sizes": [1, 3]} | change)
