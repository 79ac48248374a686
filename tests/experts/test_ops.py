"""The private ops around the grouped products."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ssm._ops.dispatch.api import combine, dispatch
from jax_ssm._ops.expert_activation.api import expert_activation
from jax_ssm._ops.route.api import route
from jax_ssm._ops.route.xla import Rule
from tests.experts import reference
from tests.support.accuracy import assert_close, assert_matches, in_float64, normal
from tests.support.integers import INT_MAX

PLAIN = Rule(top_k=3, sigmoid=False, normalize=True, epsilon=0.0, scale=1.0, num_groups=1, top_groups=1)


def routes(logits, bias, real, rule, implementation):
    return jax.jit(functools.partial(route, rule=rule, name="", implementation=implementation))(logits, bias, real)


def check_routes(logits, bias, real, rule, implementation):
    weights, places, sizes = routes(logits, bias, real, rule, implementation)
    rank, want, _ = in_float64(lambda *xs: reference.route(*xs, rule), logits, bias)
    experts, count = np.argsort(rank)[:, : rule.top_k], logits.shape[1]
    assert_close(weights, np.take_along_axis(want, experts, 1), 1e-6)
    bins = (experts if real is None else np.where(real[:, None], experts, count)).ravel()
    np.testing.assert_array_equal(places.ravel(), np.argsort(np.argsort(bins, kind="stable")))
    np.testing.assert_array_equal(sizes, np.bincount(bins, minlength=count)[:count])


@pytest.mark.parametrize(
    ("tokens", "count", "biased", "changes"),
    [
        (70, 5, False, {"top_k": 5}),
        (3, 512, True, {"top_k": 32, "normalize": False, "scale": 2.0}),
        (40, 66, True, {"sigmoid": True, "epsilon": 0.1, "num_groups": 6, "top_groups": 2}),
        (5, 32, False, {"sigmoid": True, "normalize": False, "num_groups": 32, "top_groups": 4}),
        pytest.param(20_001, 256, False, {"top_k": 8}, marks=pytest.mark.gpu),
    ],
)
def test_routes_are_a_stable_sort_of_the_best_experts(implementation, tokens, count, biased, changes):
    """Logits of a few values tie often, and are never within rounding of each other."""
    rng = np.random.default_rng(0)
    logits, bias = np.round(normal(rng, (tokens, count), scale=4)) / 2, normal(rng, count, scale=0.1)
    real = rng.random(tokens) < 0.8 if tokens > 5 else None
    check_routes(logits, bias if biased else None, real, PLAIN._replace(**changes), implementation)


def test_a_block_that_routes_several_rounds_of_tokens(cuda, monkeypatch):
    monkeypatch.setattr("jax_ssm._ops.route.cuda._MOST_BLOCKS", 3)
    rng = np.random.default_rng(0)
    check_routes(normal(rng, (100, 4)), None, rng.random(100) < 0.8, PLAIN, cuda)


@pytest.mark.parametrize("changes", [{}, {"sigmoid": True, "num_groups": 2, "top_groups": 1}])
def test_logits_that_are_not_finite_still_choose_distinct_experts(implementation, changes):
    logits = np.repeat(np.float32([[np.nan], [-np.nan], [np.inf], [-np.inf], [0]]), 8, axis=1)
    weights, places, sizes = routes(logits, None, None, PLAIN._replace(**changes), implementation)
    assert sizes.tolist() == [5, 5, 5, 0, 0, 0, 0, 0]
    np.testing.assert_array_equal(places, np.arange(15).reshape(3, 5).T)
    assert np.isnan(weights[:2]).all()
    assert_close(weights[4], np.full(3, 1 / 3), 1e-6)


@pytest.mark.parametrize("normalize", [True, False])
def test_gradients_of_tiny_sigmoid_scores(implementation, normalize):
    rule = PLAIN._replace(sigmoid=True, normalize=normalize, epsilon=1e-20)
    logits = np.float32([[-50, -51, -52, -53], [-200] * 4])

    def first(logits):
        return route(logits, None, None, rule, name="", implementation=implementation).weights[:, 0].sum()

    want = in_float64(jax.grad(lambda logits: reference.route(logits, None, rule)[1][:, 0].sum()), logits)
    assert_close(jax.jit(jax.grad(first))(logits), want, 1e-4)


def test_too_many_experts_for_the_kernel_are_refused():
    with pytest.raises(ValueError, match="num_experts is 513, above 512"):
        routes(np.zeros((1, 513), np.float32), None, None, PLAIN, "cuda")


def moved(x, rows, weights, places, gated, implementation):
    return (
        dispatch(x, places, implementation),
        combine(rows, places, implementation),
        expert_activation(rows, weights, places, gated=gated, implementation=implementation),
    )


def moved_reference(x, rows, weights, places, gated):
    order = jnp.argsort(places.ravel())
    wide = rows.astype(weights.dtype)
    active = jax.nn.silu(wide[:, ::2]) * wide[:, 1::2] if gated else jnp.maximum(wide, 0) ** 2
    return x[order // places.shape[1]], rows[places].sum(1), (active * weights.ravel()[order, None]).astype(rows.dtype)


@pytest.mark.parametrize(
    ("dtype", "top_k", "width", "gated"),
    [("bfloat16", 9, 528, True), ("float32", 2, 12, False), ("float16", 3, 70, True), ("float32", 1, 37, False)],
)
def test_dispatch_combine_and_activation(implementation, dtype, top_k, width, gated):
    rng = np.random.default_rng(0)
    operands = {"x": normal(rng, (7, width), dtype), "rows": normal(rng, (7 * top_k, width), dtype)}
    operands["weights"] = normal(rng, (7, top_k))
    places = rng.permutation(7 * top_k).astype(np.int32).reshape(7, top_k)
    assert_matches(moved, moved_reference, operands, places=places, gated=gated, implementation=implementation)


def test_a_place_out_of_range_is_skipped(cuda):
    x, places = np.ones((2, 8), np.float32), np.int32([[1, -1], [INT_MAX, 4]])
    _, sums, active = jax.jit(moved, static_argnums=(4, 5))(x, np.tile(x, (2, 1)), x[:, :2], places, False, cuda)
    assert sums[:, 0].tolist() == [1, 0]
    assert active[1, 0] == 1


@pytest.mark.large
def test_more_than_2_to_the_31_elements(cuda):
    tokens, top_k, width = 2**16 + 1, 8, 4096

    @jax.jit
    def errors():
        x = jnp.broadcast_to((jnp.arange(tokens) % 8).astype(jnp.bfloat16)[:, None], (tokens, width))
        places = jnp.arange(tokens * top_k)[::-1].reshape(top_k, tokens).T
        weights = jnp.ones((tokens, top_k))
        rows = expert_activation(dispatch(x, places, cuda), weights, places, gated=False, implementation=cuda)
        return jnp.abs(combine(rows, places, cuda) - top_k * x * x).max()

    assert errors() == 0
