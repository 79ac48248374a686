"""`project` against its formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ssm._ops.project.api import Norm, Residual, project
from tests.support.accuracy import DTYPES, LIMITS, assert_close, assert_matches, normal

EPSILON = 0.1


@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
def formula(x, kernels, biases=None, gate=None, scale=None, residual=None, groups=1):
    if gate is not None:
        x = x * jax.nn.silu(gate)
    if scale is not None:
        runs = x.reshape(*x.shape[:-1], groups, -1)
        x = (runs / jnp.sqrt(jnp.mean(runs**2, -1, keepdims=True) + EPSILON)).reshape(x.shape) * scale
    biases = biases or [None] * len(kernels)
    ys = [(x @ w + (0 if bias is None else bias)).astype(w.dtype) for w, bias in zip(kernels, biases, strict=True)]
    return ys if residual is None else [residual + ys[0]]


def op(scale=None, groups=1, **operands):
    return project(**operands, norm=None if scale is None else Norm(scale, EPSILON, groups))


def random_operands(rows, k, columns, dtype, *optional):
    rng = np.random.default_rng(0)
    shapes = {"x": (*rows, k), "gate": (*rows, k), "scale": k, "residual": (*rows, columns[0])}
    operands = {name: normal(rng, shapes[name], dtype) for name in ("x", *optional) if name in shapes}
    if "biases" in optional:
        operands["biases"] = [None if i == 1 else normal(rng, n, dtype) for i, n in enumerate(columns)]
    return operands | {"kernels": [normal(rng, (k, n), dtype, k**-0.5) for n in columns]}


@pytest.fixture
def check(cuda_calls):
    """Compares with the formula, on a call that the kernel takes."""

    def check(operands, *, gradients=False, groups=1, implementation):
        assert len(cuda_calls(lambda operands: op(**operands, groups=groups), operands)) == 1
        return assert_matches(op, formula, operands, gradients=gradients, groups=groups, implementation=implementation)

    return check


@pytest.mark.parametrize("dtype", DTYPES)
def test_several_matrices(check, implementation, dtype):
    check(random_operands((1, 1), 136, [128, 40, 8, 72], dtype, "scale", "biases"), implementation=implementation)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("rows", "k", "columns", "groups", "dtype"),
    [
        ((1,), 5120, 64, 1, "bfloat16"),
        ((2, 4), 2560, 48, 8, "bfloat16"),
        ((3,), 2056, 20, 1, "float32"),
        ((8,), 96, 1048, 4, "float16"),
        ((), 8, 8, 1, "float32"),
        ((8,), 1232, 16, 2, "float32"),
        ((2,), 10240, 8, 1, "float16"),
        ((3,), 8232, 40, 1, "bfloat16"),  # too large for a block, and for one pass of `project_prepare`
        ((5,), 2080, 72, 4, "float32"),
    ],
)
def test_gate_norm_and_residual(check, cuda, rows, k, columns, groups, dtype):
    check(random_operands(rows, k, [columns], dtype, "gate", "scale", "residual"), groups=groups, implementation=cuda)


@pytest.mark.parametrize(("k", "dtype"), [(24, "float32"), (5144, "bfloat16")])
def test_two_blocks_share_the_sums_of_a_narrow_matrix(check, cuda, k, dtype):
    check(random_operands((7,), k, [24], dtype, "biases", "residual"), implementation=cuda)


@pytest.mark.parametrize("optional", [(), ("gate",)], ids=["plain", "gated"])
@pytest.mark.parametrize(("rows", "k"), [(4, 72), (5, 1096)])
def test_without_a_norm(check, implementation, rows, k, optional):
    check(random_operands((rows,), k, [24], "bfloat16", *optional), implementation=implementation)


def test_the_offset_of_a_scale_is_added_in_float32(implementation):
    """In bfloat16, 1 + 2**-10 is 1."""
    norm = Norm(jnp.full(8, 2**-10, jnp.bfloat16), 0.0, offset=1.0)
    [y] = project(jnp.full((1, 8), 3.0), [jnp.eye(8)], norm=norm, implementation=implementation)
    np.testing.assert_allclose(y, 1 + 2**-10, rtol=1e-5)


def test_a_float32_stream_with_narrow_weights(check, implementation):
    operands = random_operands((2,), 64, [64], "float32", "scale", "residual")
    operands["kernels"] = [operands["kernels"][0].astype(jnp.bfloat16)]
    check(operands, implementation=implementation)


def test_the_product_is_rounded_before_the_residual(implementation):
    x, kernel = jnp.array([[256, 1, 0, 0, 0, 0, 0, 0]], jnp.bfloat16), jnp.ones((8, 8), jnp.bfloat16)
    run = functools.partial(project, x, [kernel], residual=jnp.ones((1, 8)) / 2, implementation=implementation)
    np.testing.assert_array_equal(run()[0], 256.5)
    np.testing.assert_array_equal(run(dtype=jnp.float32)[0], 257.5)
    np.testing.assert_array_equal(run(residual=Residual(jnp.ones((1, 8)), 1 + 2**-10))[0], 257.25)


@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_float16_weights_with_a_stream_outside_their_range(implementation, size):
    operands = random_operands((2,), 256, [16], "float16")
    x, norm = normal(np.random.default_rng(1), (2, 256)), Norm(np.ones(256, np.float32), 0.0)
    x[:, :64] = 0
    got, want = (project(s * x, operands["kernels"], norm=norm, implementation=implementation) for s in (size, 1))
    assert_close(got, want, LIMITS["float16"][0])


@pytest.mark.parametrize("rows", [3, 6])
def test_a_non_finite_row_spoils_no_other(implementation, rows):
    operands = random_operands((rows,), 24, [16], "bfloat16", "scale")
    operands["x"][1] = np.nan
    (y,) = op(**operands, implementation=implementation)
    np.testing.assert_array_equal(np.isnan(y).any(axis=1), np.arange(rows) == 1)


def test_gradients(check, implementation):
    operands = random_operands((2,), 32, [16], "float32", "gate", "scale", "residual", "biases")
    check(operands, gradients=True, groups=2, implementation=implementation)


@pytest.mark.parametrize("count", [2, 7], ids=["few", "past-the-kernel"])
def test_vmap(implementation, count):
    def mapped(f):
        return lambda x, kernels, **options: jax.vmap(lambda x: f(x=x, kernels=kernels, **options))(x)

    operands = random_operands((count, 2), 16, [8, 12], "float32")
    assert_matches(mapped(op), mapped(formula), operands, gradients=False, implementation=implementation)


@pytest.mark.parametrize(("rows", "k", "columns"), [(9, 16, 8), (0, 16, 8), (1, 12, 8), (1, 16, 6), (1, 16, 0)])
def test_other_calls_are_plain_products(cuda_calls, rows, k, columns):
    operands = random_operands((rows,), k, [columns], "float32")
    assert not cuda_calls(lambda operands: op(**operands), operands)
    assert_matches(op, formula, operands, gradients=False, implementation=None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernels": [np.ones((9, 8), np.float32)]}, "kernel0 has shape"),
        ({"biases": [None, None]}, "2 biases for 1 kernels"),
        ({"gate": np.ones((2, 8), np.float32)}, "gate has shape"),
        ({"scale": np.ones(8, np.float32), "groups": 3}, "must divide the 8 features"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=f"^project: .*{message}"):
        op(**random_operands((1,), 8, [8], "float32") | change)
