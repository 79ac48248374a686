"""`softmax` and `alibi_slopes`."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_ssm import alibi_slopes, reference, softmax
from tests.support.accuracy import assert_close, assert_matches, in_float64, normal
from tests.support.meshes import cpu_mesh, place, run, training


def scores(*shape, dtype="float32", seed=0):
    return normal(np.random.default_rng(seed), shape, dtype, scale=3)


def keeps(*shape):
    return np.random.default_rng(1).random(shape) < 0.7


def additive(*shape, dtype="float32"):
    return np.where(keeps(*shape), scores(*shape, seed=2), -np.inf).astype(jnp.dtype(dtype))


def check(implementation, operands, **options):
    return assert_matches(softmax, reference.softmax, operands, **options, implementation=implementation)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((130, 1), "float32"),
        ((9, 3), "float16"),
        ((70, 8), "bfloat16"),
        ((33,), "float32"),
        ((3, 3, 127), "bfloat16"),
        ((5, 1024), "float16"),
        ((3, 1101), "float32"),
        ((3, 30001), "bfloat16"),
        ((2, 131073), "float32"),
        ((0, 4), "float32"),
        ((4, 0), "float32"),
    ],
    ids=str,
)
def test_row_widths(implementation, shape, dtype):
    check(implementation, {"x": scores(*shape, dtype=dtype)}, scale=0.7)


@pytest.mark.hopper
def test_the_portable_setting_reaches_the_handler(cuda, cuda_calls):
    """Both variants lower the same function, so this fails if the suite serves one from the other's cache."""
    (call,) = cuda_calls(softmax, scores(2, 8))
    assert ("portable = true" in call) == (os.environ.get("JAX_SSM_PORTABLE") == "1")


@pytest.mark.hopper
def test_rows_that_fit_the_shared_memory_of_only_some_cards(cuda):
    check(cuda, {"x": scores(3, 32767)})


@pytest.mark.parametrize(
    ("shape", "mask", "dtype"),
    [
        ((2, 3, 5, 64), (2, 1, 5, 64), "bfloat16"),
        ((2, 3, 5, 37), (2, 1, 1, 37), "float16"),
        ((2, 3, 5, 37), (3, 5, 1), "float32"),
        ((3, 40001), (40001,), "float32"),
    ],
    ids=str,
)
def test_boolean_masks_hide_nan(implementation, shape, mask, dtype):
    kept = keeps(*mask)
    x = np.where(kept, scores(*shape), np.nan).astype(jnp.dtype(dtype))
    y = check(implementation, {"x": x}, mask=kept, scale=-0.5)
    assert not np.where(kept, 0, y).any()


@pytest.mark.parametrize(
    ("shape", "mask", "slopes", "dtypes"),
    [
        ((2, 3, 5, 64), (2, 1, 5, 64), (3,), ("bfloat16", "bfloat16")),
        ((2, 3, 5, 40), (5, 40), (2, 1), ("float16", "float32")),
        ((2, 3, 5, 37), (2, 3, 5, 37), None, ("float32", "float16")),
        ((2, 3, 2, 3, 5, 37), (2, 1, 2, 1, 1, 37), (3, 1, 3), ("float32", "float32")),
        ((21,), (21,), (), ("float32", "bfloat16")),
    ],
    ids=str,
)
def test_additive_masks_and_slopes_have_gradients(implementation, shape, mask, slopes, dtypes):
    operands = {"x": scores(*shape, dtype=dtypes[0]), "mask": additive(*mask, dtype=dtypes[1])}
    operands["x"][np.broadcast_to(np.isinf(operands["mask"]), shape)] = np.nan
    if slopes is not None:
        operands["slopes"] = np.asarray(scores(*slopes, seed=3) / 8)
    check(implementation, operands, scale=0.25)


@pytest.mark.parametrize("width", [5, 40000])
@pytest.mark.parametrize("dropped", [False, -np.inf])
def test_a_fully_masked_row_gives_zeros_with_zero_gradients(implementation, width, dropped):
    mask = np.full((2, width), dropped)
    mask[1, -1] = True
    y, pull = jax.vjp(functools.partial(softmax, mask=mask, implementation=implementation), scores(2, width))
    np.testing.assert_array_equal(y, mask == 1)
    np.testing.assert_array_equal(pull(scores(2, width, seed=1))[0], 0)


def test_extreme_and_non_finite_rows_stay_apart(implementation):
    lowest, inf, nan = np.finfo(np.float32).min, np.inf, np.nan
    x = np.array(
        [[3e38, 3e38, -3e38], [lowest, lowest, -inf], [-inf] * 3, [nan, -inf, -inf], [inf, 0, 0], [0, -200, 0]]
    )
    want = [[0.5, 0.5, 0], [0.5, 0.5, 0], [0] * 3, [nan] * 3, [nan] * 3, [0.5, 0, 0.5]]
    np.testing.assert_allclose(softmax(x, implementation=implementation), want, rtol=1e-6)


def test_large_scores_lose_no_accuracy(implementation):
    check(implementation, {"x": scores(4, 200) + np.float32(1e4)})


def test_the_logarithm_of_a_kept_element_has_a_finite_gradient(implementation):
    mask = np.array([True, True, False])

    def loss(x):
        return jnp.where(mask, jnp.log(softmax(x, mask=mask, implementation=implementation)), 0)[0]

    np.testing.assert_allclose(jax.grad(loss)(np.zeros(3)), [0.5, -0.5, 0], rtol=1e-6)


@pytest.mark.parametrize("mapped", [("x",), ("x", "mask", "slopes")], ids=["folded", "looped"])
def test_vmap_of_grad_under_checkpoint(implementation, mapped):
    operands = {"x": scores(2, 3, 4, 9), "mask": additive(2, 1, 4, 9), "slopes": np.asarray(alibi_slopes(3))}
    operands |= {name: np.stack([operands[name], operands[name] / 2]) for name in mapped}
    axes = {name: 0 if name in mapped else None for name in operands}

    def program(f):
        return jax.vmap(jax.grad(jax.checkpoint(lambda xs: jnp.sin(f(**xs)).sum())), (axes,))

    got = jax.jit(program(functools.partial(softmax, implementation=implementation)))(operands)
    assert_close(got, in_float64(program(reference.softmax), operands), 1e-4)


def test_xla_has_float64_and_higher_derivatives():
    def hessian(f):
        return jax.hessian(lambda x: jnp.sin(f(x, mask=np.array([True, True, False, True]))).sum())

    got = in_float64(hessian(functools.partial(softmax, implementation="xla")), scores(4))
    assert_close(got, in_float64(hessian(reference.softmax), scores(4)), 1e-12)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_rows_shard_without_gathers(mode):
    mesh = cpu_mesh(mode, data=2, model=2, time=2)
    operands = {"x": scores(2, 4, 6, 9), "mask": additive(2, 1, 6, 9), "slopes": np.asarray(alibi_slopes(4))}
    specs = {"x": P("data", "model", "time"), "mask": P("data", None, "time"), "slopes": P("model")}
    placed = place(mesh, operands, specs)
    with jax.set_mesh(mesh):
        y, forward = run(lambda xs: softmax(**xs), placed)
        got, backward = run(training(lambda xs: softmax(**xs)), placed)
    assert_close(got, in_float64(training(lambda xs: reference.softmax(**xs)), operands), 1e-4)
    assert y.sharding.shard_shape(y.shape) == (1, 2, 3, 9)
    assert not forward
    assert {collective.kind for collective in backward} == {"all-reduce"}


def test_the_mask_is_not_copied(cuda_calls):
    (call,) = cuda_calls(lambda x, mask: softmax(x, mask=mask), scores(2, 3, 5, 8), keeps(2, 1, 1, 8))
    assert "tensor<2x1x1x8xi1>" in call


def test_gradients_have_the_same_bits_on_every_run(cuda):
    call = jax.jit(training(functools.partial(softmax, implementation=cuda)))
    jax.tree.map(np.testing.assert_array_equal, call(scores(2, 40000)), call(scores(2, 40000)))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(65537, 40), (67, 131073)], ids=str)
def test_many_rows(cuda, shape):
    check(cuda, {"x": scores(*shape)}, mask=keeps(shape[1]))


@pytest.mark.large
def test_past_2_to_the_31_elements(cuda):
    rows, width = 2**19 + 3, 4099

    def tails(f, rows, last):
        x = jnp.pad(last, [(rows - 1, 0), (0, 0)])
        y, pull = jax.vjp(functools.partial(f, mask=x > 0), x)
        return y[-1], pull(x)[0][-1]

    last = scores(1, width, dtype="bfloat16") / 3
    got = jax.jit(functools.partial(tails, functools.partial(softmax, implementation=cuda), rows))(last)
    assert_close(got, in_float64(functools.partial(tails, reference.softmax, 1), last), 8e-3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": 1.0}, ValueError, "x is a scalar"),
        ({"x": np.ones(3, int)}, TypeError, "x has dtype int32. Cast it"),
        ({"scale": np.inf}, ValueError, "scale is inf, but must be finite"),
        ({"mask": np.ones(4, int)}, TypeError, "mask has dtype int32. Pass mask != 0"),
        ({"mask": np.ones((2, 4))}, ValueError, r"mask has shape \(2, 4\), but must broadcast to x, \(2, 3, 4\)"),
        ({"mask": np.ones((1, 2, 3, 4))}, ValueError, "must broadcast to x"),
        ({"slopes": np.ones(2)}, ValueError, "slopes multiply the mask, so they need a floating one"),
        ({"slopes": np.ones(2), "mask": np.ones(4, bool)}, ValueError, "need a floating one"),
        ({"slopes": np.ones(3), "mask": np.ones(4)}, ValueError, r"slopes has shape \(3,\), .* x.shape\[:-2\], \(2,\)"),
        ({"x": np.ones((1,) * 10), "implementation": "cuda"}, ValueError, "x has 10 axes, past the kernels' limit"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"^softmax: .*{message}"):
        softmax(**{"x": np.ones((2, 3, 4))} | arguments)


def test_a_traced_scale():
    with pytest.raises(TypeError, match=r"^softmax: scale is traced, but must be static"):
        jax.jit(lambda scale: softmax(np.ones(3), scale=scale))(2.0)


def test_alibi_slopes():
    np.testing.assert_array_equal(alibi_slopes(8), 0.5 ** np.arange(1, 9))
    np.testing.assert_allclose(np.log2(alibi_slopes(6, max_bias=4)), [-1, -2, -3, -4, -0.5, -1.5], rtol=1e-6)
    for heads in (1, 12, 112):
        np.testing.assert_allclose(alibi_slopes(heads), reference.alibi_slopes(heads), rtol=1e-6)
    with pytest.raises(ValueError, match=r"^alibi_slopes: heads is 0, but must be at least 1"):
        alibi_slopes(0)
    with pytest.raises(ValueError, match=r"^alibi_slopes: max_bias is -1\.0, but must be finite and at least 0"):
        alibi_slopes(4, max_bias=-1)
