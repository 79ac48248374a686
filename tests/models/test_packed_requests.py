"""`extend` with `offsets`: each request of a packed call gets what a row of its own gets."""

import jax
import numpy as np
import pytest

from jax_ssm import models
from tests.models.families import random_model, random_tokens
from tests.support.accuracy import assert_close

extend = jax.jit(models.CausalLM.extend, static_argnames=("logits", "num_decoding"))

PAST, COUNTS = np.int32([3, 6, 0, 2, 4]), np.int32([1, 1, 17, 0, 2])
OFFSETS = np.int32([0, *np.cumsum(COUNTS)])
PROMPTS, ROWS = random_tokens(5, 6), random_tokens(5, 17, seed=1)
REAL = np.arange(17) < COUNTS[:, None]
PACKED = np.int32([[*ROWS[REAL], -5, 10**6]])  # the last two belong to no request


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("family", "num_decoding"), [("bamba", 0), ("bamba", 2), ("jamba", 2), ("lfm3", 1), ("qwen3_5_text", 2)]
)
def test_with_a_state(family, num_decoding):
    model = random_model(family)
    _, state = extend(model, np.pad(PROMPTS, [(0, 0), (0, 11)]), model.init_state(5, 24), lengths=PAST)
    want, want_state = extend(model, ROWS, state, lengths=COUNTS)
    got, got_state = extend(model, PACKED, state, offsets=OFFSETS, num_decoding=num_decoding)
    assert_close(got[0], np.pad(np.asarray(want)[REAL], [(0, 2), (0, 0)]), 1e-4)
    assert_close(jax.tree.leaves(got_state), jax.tree.leaves(want_state), 1e-4)


@pytest.mark.anywhere
@pytest.mark.parametrize("requests", [5, 2], ids=["with prompts", "only decoding"])
def test_with_a_pool(requests):
    model = random_model("bamba")
    where = {"slots": np.int32([6, 0, 3, 1, 4]), "table": np.random.default_rng(0).permutation(15).reshape(5, 3)}
    pool = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), model.init_pool(7, 15, page_size=8))
    _, pool = extend(
        model, np.pad(PROMPTS, [(0, 0), (0, 11)]), pool, lengths=PAST, past=0 * PAST, **where, logits="last"
    )
    want, _ = extend(model, ROWS, pool, lengths=COUNTS, past=PAST, **where, logits="last")
    where = {name: x[:requests] for name, x in (where | {"past": PAST}).items()}
    got, _ = extend(model, PACKED, pool, offsets=OFFSETS[: requests + 1], num_decoding=2, **where, logits="last")
    assert_close(got, want[:requests], 1e-4)


def test_num_decoding_leaves_the_gradients_as_they_are():
    model = random_model("lfm2", {"num_hidden_layers": 1, "full_attn_idxs": []})
    state = jax.tree.map(np.ones_like, model.init_state(5, 0))

    def loss(model, layers, n):
        logits, final = model.extend(PACKED, models.State(layers, PAST), offsets=OFFSETS, num_decoding=n)
        return sum((x**2).mean() for x in jax.tree.leaves((logits, final.layers)))

    got, want = (jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)(model, state.layers, n) for n in (2, 0))
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), 1e-5)


def test_decoding_requests_take_the_step_kernel(cuda_calls):
    model = random_model("mamba2")
    state = jax.eval_shape(lambda: model.init_state(5, 0))

    def handlers(n):
        calls = cuda_calls(
            lambda model, state: model.extend(PACKED, state, offsets=OFFSETS, num_decoding=n), model, state
        )
        return {name for name in ("mamba2_step_mixer", "ssd") if any(f"@jax_ssm_{name}" in call for call in calls)}

    assert (handlers(0), handlers(2)) == ({"ssd"}, {"ssd", "mamba2_step_mixer"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_decoding": 3}, "num_decoding is 3, so offsets must start with 0, 1, ... 3"),
        ({"num_decoding": 6}, "num_decoding is 6, but there are only 5 requests"),
        ({"offsets": OFFSETS[:3]}, r"state.lengths has shape \(5,\), but must be \(s,\) = \(2,\)"),
    ],
)
def test_errors(options, message):
    model = random_model("mamba2")
    with pytest.raises(ValueError, match=f"CausalLM.extend: {message}"):
        jax.eval_shape(lambda: model.extend(PACKED, model.init_state(5, 0), **{"offsets": OFFSETS} | options))


def test_offsets_on_a_device_are_checked_too():
    model, offsets = random_model("mamba2"), jax.device_put(OFFSETS)
    with pytest.raises(ValueError, match="num_decoding is 3, so offsets must start with"):
        jax.eval_shape(lambda: model.extend(PACKED, model.init_state(5, 0), offsets=offsets, num_decoding=3))
