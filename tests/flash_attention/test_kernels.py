"""Calls that reach the rarer paths of the kernels: their tile sizes, their jobs and their rescaling."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ssm
from jax_ssm._core.primitive import run
from jax_ssm._ops.flash_attention.api import ATTENTION
from tests.flash_attention.calls import assert_agrees, both_passes, ids, operands
from tests.support.accuracy import assert_matches, normal

pytestmark = pytest.mark.hopper


@pytest.mark.parametrize("p", [128, 256])
def test_wide_heads_over_several_tiles_with_a_gap(cuda, p):
    """Each head size has its own tiles and stages. The gap crosses the borders at 64 and at 80 keys."""
    assert_agrees(cuda, (1, 200, 1, 1, p), [{"segment_ids": ids([(-1, 1), (0, 60), (-1, 25), (0, 114)])}])


@pytest.mark.parametrize("h", [12, 128])
def test_a_group_of_many_heads(cuda, h):
    """Its heads share a tile, as far as a power of two divides them and the tile has room."""
    assert_agrees(cuda, (1, 23, h, 1, 8), [{"lengths": np.int32([22])}])


def test_a_tile_of_many_sequences(cuda):
    """Each is a job of its own, so the pipeline of jobs wraps around several times."""
    offsets = np.cumsum([1, 1, 1, 2, 0, 3, 1, 23, 1, 1, 2, 30, 1], dtype=np.int32)
    assert_agrees(cuda, (1, 70, 1), [{"offsets": offsets}], causal=False)


@pytest.mark.parametrize("step", [0.03, 0.12, -0.12])
def test_logits_that_drift_along_the_row(cuda, step):
    """The baseline lags a slow rise and follows a fast one. Float16 has the least room for the weights."""
    xs = operands(1, 280, 1, dtype="float16")
    xs["q"][..., 0], xs["k"][0, :, 0, 0] = 4, step * (np.arange(280) - 140)
    # The gradient of q is a sum over these large keys that mostly cancels, so it has no typical error.
    assert_matches(jax_ssm.attention, jax_ssm.reference.attention, {"v": xs.pop("v")}, **xs, implementation=cuda)


@pytest.mark.parametrize("p", [128, 256])
def test_nan_in_the_neighbouring_sequences(cuda, p):
    layout, own = {"offsets": np.int32([0, 10, 70, 75])}, slice(10, 70)
    xs = operands(1, 75, 2, 1, p)
    d_out = normal(np.random.default_rng(1), xs["q"].shape, "bfloat16")
    clean = both_passes(xs, d_out, layout, causal=False, implementation=cuda)
    for x in (*xs.values(), d_out):
        x[0, : own.start], x[0, own.stop :] = np.nan, -np.inf
    got = both_passes(xs, d_out, layout, causal=False, implementation=cuda)
    for name in clean:
        np.testing.assert_array_equal(got[name][0, own], clean[name][0, own], err_msg=name)


def test_no_range_leads_out_of_bounds(cuda):
    """The public call never makes such ranges. The emulator and the sanitizer watch the accesses."""
    t, rng = 70, np.random.default_rng(0)
    limits = np.iinfo(np.int32)
    values = np.int32([limits.min, -1, 0, 1, 63, 64, t - 1, t, t + 1, 128, limits.max])

    def attend(key_range, query_range, xs):
        given = {"q": "bthp", "k": "bcgp", "v": "bcgp", "key_range": "btr", "query_range": "bcr", "tokens": "t"}
        arrays = xs | {"key_range": key_range, "query_range": query_range, "tokens": jnp.arange(t)}
        return run(
            ATTENTION,
            {name: (arrays[name], letters) for name, letters in given.items()},
            {"out": (jnp.bfloat16, "bthp")},
            split="bh",
            implementation=cuda,
            attributes={"scale": 0.25},
            residuals={"statistics": (jnp.float32, "bhtr"), "saved_out": (jnp.bfloat16, "bthp")},
        )["out"]

    @jax.jit
    def with_gradients(xs, *ranges):
        out, pull = jax.vjp(functools.partial(attend, *ranges), xs)
        return out, pull(out)[0]

    key_range, query_range = rng.choice(values, (2, 2, t, 2))
    out, gradients = with_gradients(operands(2, t, 1), key_range, query_range)
    assert not np.float32(out)[key_range[..., 0] < 0].any()
    assert not np.float32(gradients["v"])[query_range[..., 0] < 0].any()
