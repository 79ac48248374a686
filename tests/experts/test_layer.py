"""`nn.Experts` on whole sequences."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jax_ssm import nn
from tests.experts import reference
from tests.experts.calls import assert_trains, exact_step, step, trained
from tests.experts.reference import KINDS, abstract, build
from tests.support.accuracy import assert_close, in_float64, normal

X = normal(np.random.default_rng(0), (2, 9, 32))
IDS = np.zeros((2, 9), np.int32)


@pytest.mark.parametrize(
    ("kind", "dtype", "further"),
    [
        ("qwen", "bfloat16", {}),
        ("nemotron", "float32", {"use_bias": True}),
        ("jamba", "float32", {"hidden_features": 5, "num_experts": 3, "top_k": 2}),
    ],
)
def test_outputs_balance_and_gradients(implementation, kind, dtype, further):
    assert_trains(implementation, (2, 19, 32), dtype, **KINDS[kind] | further)


def test_a_norm_and_a_residual_on_many_tokens():
    layer, scale = build(**KINDS["lfm2"]), X[0, 0] / 4
    assert_close(jax.jit(step)(layer, X, scale), in_float64(exact_step, layer, X, scale), 1e-5)


def test_all_tokens_to_one_expert_and_nan_in_the_others(implementation):
    layer = build(top_k=1, normalize=False, selection_bias=True, implementation=implementation)
    layer.router.selection_bias.set_value(np.where(np.arange(16) == 5, 9, 0).astype(np.float32))
    want = in_float64(reference.experts, layer, X)
    for kernel in layer.routed.in_kernel, layer.routed.out_kernel:
        kernel.get_value()[np.arange(16) != 5] = np.nan
    got, gradients = trained(layer, X, IDS, (X, np.float32(1)))
    assert_close(got, want, 1e-5)
    assert all(np.isfinite(each).all() for each in gradients)
    for stack in (each for each in gradients if len(each) == 16 and each.ndim == 3):
        assert np.flatnonzero(np.abs(stack).sum((1, 2))).tolist() == [5]

    # The same program, on a batch that is all padding.
    got, gradients = trained(layer, np.full_like(X, np.nan), IDS - 1, (X, np.float32(1)))
    assert not any(np.any(each) for each in (*got, *gradients))


@pytest.mark.gpu
def test_every_run_gives_the_same_bits(cuda):
    layer = build(128, num_experts=64, top_k=8, param_dtype="bfloat16", implementation=cuda, **KINDS["qwen"])
    x = normal(np.random.default_rng(0), (2, 3000, 128), "bfloat16")
    first, *others = (trained(layer, x, np.zeros(x.shape[:2], np.int32), (x, np.float32(1))) for _ in range(4))
    for other in others:
        assert_close(other, first, 0)


@pytest.mark.parametrize("shape", [(0, 3, 32), (2, 0, 32)])
def test_no_tokens(shape):
    (y, balance), gradients = trained(
        build(),
        np.zeros(shape, np.float32),
        np.zeros(shape[:2], np.int32),
        (np.zeros(shape, np.float32), np.float32(1)),
    )
    assert y.shape == shape
    assert not any(np.any(each) for each in (balance, *gradients))


def test_gradients_of_each_example(implementation):
    def each_gradient(f):
        return jax.vmap(
            lambda layer, x: jax.tree.leaves(jax.grad(lambda m: (f(m, x[None]) ** 2).sum())(layer)), (None, 0)
        )

    layer = build(num_experts=4, implementation=implementation)
    want = in_float64(each_gradient(lambda *xs: reference.experts(*xs)[0]), layer, X)
    assert_close(jax.jit(each_gradient(nn.Experts.__call__))(layer, X), want, 1e-4)


def test_second_derivatives_in_float64():
    def curvature(f):
        return lambda layer, x: jax.jvp(jax.grad(lambda x: (f(layer, x) ** 2).sum()), (x,), (x[::-1],))[1]

    layer = build(num_experts=4, router="sigmoid")
    want = in_float64(curvature(lambda *xs: reference.experts(*xs)[0]), layer, X)
    assert_close(in_float64(curvature(nn.Experts.__call__), layer, X), want, 1e-10)


@pytest.mark.parametrize(("names", "again"), [((), 1), (("experts",), 0)])
def test_what_a_checkpoint_runs_again(cuda_calls, names, again):
    """Never the second product or the sum after it. The name keeps the routes and the first product."""
    run = jax.checkpoint(nn.Experts.__call__, policy=jax.checkpoint_policies.save_only_these_names(*names))
    calls = cuda_calls(jax.value_and_grad(lambda *xs: run(*xs).sum(), (0, 1)), abstract(), X)
    handlers = [re.search(r"@jax_ssm_(\w+)", line)[1] for line in calls]
    counts = [handlers.count(name) for name in ("route_forward", "grouped_matmul_product", "dispatch_combine")]
    assert counts == [1 + again, 4 + again, 2]


def test_the_initial_values_and_that_no_optimiser_moves_the_selection_bias():
    keywords = {"hidden_features": 16, "num_experts": 4, "top_k": 2, "selection_bias": True, "param_dtype": "bfloat16"}
    layer = nnx.jit(lambda: nn.Experts(64, **keywords, rngs=nnx.Rngs(0)))()
    for kernel, fan_in in (layer.routed.in_kernel, 64), (layer.routed.out_kernel, 16):
        values = np.float32(kernel[...])
        assert 0.99 <= np.abs(values).max() * fan_in**0.5 <= 1
        assert (values[0] != values[1]).any()
    bias = layer.router.selection_bias
    assert (bias.dtype, bias[...].tolist()) == (jnp.float32, [0] * 4)

    bias[...] = jnp.ones(4)
    optimizer = nnx.Optimizer(layer, optax.chain(optax.add_decayed_weights(1), optax.sgd(1)), wrt=nnx.Param)
    nnx.jit(nnx.Optimizer.update)(optimizer, layer, jax.tree.map(np.zeros_like, nnx.state(layer, nnx.Param)))
    assert not np.any(layer.router.kernel[...])
    assert bias[...].tolist() == [1] * 4


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"top_k": 17}, ValueError, "top_k is 17, but must be at most the 16 experts"),
        ({"top_k": 0}, ValueError, "top_k is 0, but must be at least 1"),
        ({"num_groups": 8, "top_groups": 1}, ValueError, "top_k is 3, but must be at most the 2 experts"),
        ({"num_groups": 3}, ValueError, "num_groups is 3, but must divide the 16 experts"),
        ({"top_groups": 2}, ValueError, "top_groups is 2, but must be at most num_groups"),
        ({"router": "relu"}, ValueError, "router is 'relu'"),
        ({"router_dtype": "int8"}, TypeError, "router_dtype is 'int8'"),
        ({"routed_scale": np.inf}, ValueError, "routed_scale is inf"),
        ({"epsilon": -1}, ValueError, "epsilon is -1.*1e-20"),
        ({"rngs": 0}, TypeError, "rngs is of type int"),
        ({"shared_gate": True}, ValueError, "shared_gate is True, but there is no shared expert"),
        ({"latent_features": 0}, ValueError, "latent_features is 0"),
        ({"hidden_features": 1.5}, TypeError, "hidden_features is 1.5"),
    ],
)
def test_bad_settings(keywords, error, message):
    with pytest.raises(error, match=f"Experts: {message}"):
        abstract(**keywords)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [(X[0], {}, "x has shape"), (X[..., :8], {}, "x has shape"), (X, {"lengths": np.int32([1])}, "lengths has shape")],
)
def test_bad_arguments(x, options, message):
    with pytest.raises(ValueError, match=f"Experts: {message}"):
        abstract()(x, **options)
