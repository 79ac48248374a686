"""The gated RMS norm."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_ssm._ops.gated_norm.api import Settings, gated_norm, gated_norm_then, plain_gated_norm
from jax_ssm.reference._recurrence import widen
from tests.support.accuracy import assert_close, assert_matches, in_float64, normal
from tests.support.meshes import cpu_mesh, place, run, training


def reference(x, z, scale, num_groups=1, epsilon=1e-5, norm_before_gate=False):
    dtype, (x, z, scale) = x.dtype, widen(x, z, jnp.broadcast_to(scale, x.shape))
    gate = jax.nn.silu(z)
    groups = (x if norm_before_gate else x * gate).reshape(*x.shape[:-1], num_groups, x.shape[-1] // num_groups)
    y = (groups / jnp.sqrt((groups**2).mean(-1, keepdims=True) + epsilon)).reshape(x.shape) * scale
    return (y * gate if norm_before_gate else y).astype(dtype)


def operands(shape, dtypes=("float32",) * 3):
    rng, shapes = np.random.default_rng(0), {"x": shape, "z": shape, "scale": shape[-1:]}
    return {name: normal(rng, shapes[name], dtype) for name, dtype in zip(shapes, dtypes, strict=True)}


@pytest.mark.parametrize(
    ("shape", "groups", "before", "dtypes"),
    [
        ((2, 3, 5120), 1, False, ("bfloat16", "bfloat16", "float32")),
        ((2, 3, 5120), 8, True, ("float16",) * 3),
        ((2, 300, 24), 2, False, ("float32",) * 3),
        ((2, 2, 3, 1026), 3, True, ("float32",) * 3),
        ((3, 37, 5, 128), 1, True, ("bfloat16", "bfloat16", "float32")),
        ((1, 259, 384), 2, True, ("float16",) * 3),
        ((3, 35), 1, False, ("bfloat16",) * 3),
        ((16384,), 1, False, ("float32",) * 3),
        ((2, 3, 64), 1, False, ("bfloat16", "float32", "float16")),
        ((2, 0, 8), 1, False, ("float32",) * 3),
    ],
    ids=str,
)
def test_against_the_reference(implementation, shape, groups, before, dtypes):
    options = {"num_groups": groups, "norm_before_gate": before, "epsilon": 0.01}
    assert_matches(gated_norm, reference, operands(shape, dtypes), **options, implementation=implementation)


@pytest.mark.parametrize(("shape", "groups", "before"), [((2, 3, 640), 2, False), ((2, 9, 24), 1, True)], ids=str)
def test_with_a_product_after_it(implementation, shape, groups, before):
    def ours(x, z, scale, kernel, implementation):
        return gated_norm_then(jnp.dot, Settings(groups, 0.01, before, implementation), x, z, scale, kernel)

    def exact(x, z, scale, kernel):
        return reference(x, z, scale, groups, 0.01, before) @ kernel

    inputs = operands(shape) | {"kernel": normal(np.random.default_rng(1), (shape[-1], 5))}
    with jax.default_matmul_precision("highest"):
        assert_matches(ours, exact, inputs, implementation=implementation)


def test_rows_of_zeros_and_of_nan_stay_apart(implementation):
    inputs = operands((1, 300, 16))
    inputs["x"][0, 0], inputs["x"][0, 1, 0] = 0, np.nan
    y = np.asarray(gated_norm(**inputs, num_groups=2, implementation=implementation))
    assert not y[0, 0].any()
    assert np.isnan(y[0, 1, :8]).all()
    assert np.isnan(y).sum() == 8


def test_the_gradient_of_each_element_of_a_vmap(implementation):
    def program(f):
        each = jax.grad(lambda *xs: jnp.sin(f(*xs)).sum(), (0, 1, 2))
        return lambda xs: jax.vmap(each, (0, 0, None))(xs["x"], xs["z"], xs["scale"])

    inputs = operands((3, 2, 5, 16))
    got = jax.jit(program(functools.partial(gated_norm, implementation=implementation)))(inputs)
    assert_close(got, in_float64(program(reference), inputs), 1e-4)


def test_gradients_have_the_same_bits_on_every_run(cuda):
    call, inputs = jax.jit(training(lambda xs: gated_norm(**xs, implementation=cuda))), operands((2, 300, 320))
    jax.tree.map(np.testing.assert_array_equal, call(inputs), call(inputs))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(("norm", "groups"), [(gated_norm, 4), (plain_gated_norm, 2)], ids=["whole", "divided"])
def test_sharding_gathers_nothing(mode, norm, groups):
    mesh, inputs = cpu_mesh(mode, data=2, model=4), operands((2, 3, 32))
    specs = {"x": P("data", None, "model"), "z": P("data", None, "model"), "scale": P("model")}
    with jax.set_mesh(mesh):
        got, found = run(training(lambda xs: norm(**xs, num_groups=groups)), place(mesh, inputs, specs))
    assert_close(got, in_float64(training(lambda xs: reference(**xs, num_groups=groups)), inputs), 1e-4)
    assert {collective.kind for collective in found} == {"all-reduce"}


@pytest.mark.large
def test_past_2_to_the_31_elements(cuda):
    rows, d = 2**19 + 3, 4096

    def tails(f, rows, last):
        x = jnp.pad(last, [(rows - 1, 0), (0, 0)])
        y, pull = jax.vjp(lambda scale: f(x, x, scale), jnp.ones(d))
        return y[-1], pull(y)[0]

    last = normal(np.random.default_rng(0), (1, d), "bfloat16")
    got = jax.jit(functools.partial(tails, functools.partial(gated_norm, implementation=cuda), rows))(last)
    assert_close(got, in_float64(functools.partial(tails, reference, 1), last), 8e-3)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (operands((2, 8)) | {"z": np.ones((1, 8))}, r"z has shape \(1, 8\), but must have that of x"),
        (operands((2, 8)) | {"scale": np.ones(4)}, "must end with the 4 features of scale"),
        (operands((2, 8)) | {"num_groups": 3}, "num_groups is 3, but must divide the 8 features"),
        (operands((16392,)) | {"implementation": "cuda"}, "a group has 16392 features, past the kernels' limit"),
    ],
    ids=["z", "scale", "num_groups", "limit"],
)
def test_bad_arguments(inputs, message):
    with pytest.raises(ValueError, match=f"^gated_norm: .*{message}"):
        gated_norm(**inputs)
