"""The fused decoding step of `nn.Experts`."""

import jax
import numpy as np
import pytest

from tests.experts.calls import assert_steps, exact_step, step
from tests.experts.reference import KINDS, abstract, build
from tests.support.accuracy import assert_close, in_float64, normal

X = normal(np.random.default_rng(0), (2, 1, 32))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("kind", "dtype", "tokens", "normed"),
    [
        ("qwen", "bfloat16", (1, 1), True),
        ("nemotron", "bfloat16", (2, 2), True),
        ("jamba", "float32", (1, 3), False),
        ("lfm2", "float16", (3, 1), False),
    ],
)
def test_kinds(cuda, kind, dtype, tokens, normed):
    assert_steps(cuda, (*tokens, 40), dtype, normed=normed, **KINDS[kind])


@pytest.mark.parametrize("kind", ["qwen", "nemotron"])
def test_the_twin_on_xla(kind):
    with jax.default_device(jax.devices("cpu")[0]):
        assert_steps(None, (2, 2, 32), **KINDS[kind])


@pytest.mark.parametrize(("width", "hidden"), [(6200, 8), (8, 3104)])
def test_a_sum_that_is_longer_than_the_window_and_the_stages(cuda, width, hidden):
    keywords = {"hidden_features": hidden, "num_experts": 8, "top_k": 2, "latent_features": 8, "gated": False}
    assert_steps(cuda, (1, 1, width), "bfloat16", **keywords)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("tokens", [1, 16])
def test_a_models_widths(cuda, tokens):
    keywords = KINDS["qwen"] | {
        "hidden_features": 512,
        "shared_features": 512,
        "num_experts": 8,
        "top_k": 8 // tokens or 1,
    }
    assert_steps(cuda, (tokens, 1, 2048), "bfloat16", **keywords)


def test_float32_weights_are_read_without_a_cast(cuda):
    assert_steps(cuda, (1, 1, 32), "bfloat16", param_dtype="float32", **KINDS["qwen"])


def test_only_the_chosen_experts_are_read_and_a_nan_stays_in_its_token(cuda):
    layer = build(selection_bias=True, implementation=cuda)
    layer.router.selection_bias.set_value(np.where(np.arange(16) < 3, 9, 0).astype(np.float32))
    want = in_float64(exact_step, layer, X, None)
    for kernel in layer.routed.in_kernel, layer.routed.out_kernel:
        kernel.get_value()[3:] = np.nan
    y = jax.jit(step)(layer, np.concatenate([X, np.full_like(X[:1], np.nan)]), None)
    assert_close(y[:2], want, 1e-5)
    assert np.isnan(y[2]).all()


def test_vmap_and_gradients(cuda):
    layer, xs = build(**KINDS["qwen"], implementation=cuda), np.stack([X, -X])

    def loss(f):
        return jax.value_and_grad(lambda xs, layer: (jax.vmap(lambda x: f(layer, x, None))(xs) ** 2).sum())

    assert_close(jax.jit(loss(step))(xs, layer), in_float64(loss(exact_step), xs, layer), 1e-4)


@pytest.mark.parametrize(
    ("tokens", "keywords", "fused"),
    [
        (16, {}, True),
        (17, {}, False),
        (1, {"hidden_features": 20}, False),
        (1, {"use_bias": True}, False),
        (8, {"hidden_features": 2**20}, False),  # tokens would read the same large experts again and again
    ],
)
def test_which_calls_are_fused(cuda_calls, tokens, keywords, fused):
    calls = cuda_calls(step, abstract(**KINDS["qwen"] | keywords), np.zeros((tokens, 1, 32), np.float32), None)
    assert (len(calls) == 1 and "experts_step_layer" in calls[0]) if fused else any("route" in each for each in calls)
