"""`decode_attention` with `offsets`: requests of any lengths in one row."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ssm
from jax_ssm import Affine, Rope
from tests.attention.calls import arguments, assert_agrees, call
from tests.support.accuracy import assert_close, assert_matches, normal, stacked

INT_MAX = 2**31 - 1


def packed(past, counts, c, *, before=2, after=3, **options):
    """Requests of `counts` new tokens, with tokens of no request on both sides."""
    offsets = np.cumsum([before, *counts], dtype=np.int32)
    return arguments(past, int(offsets[-1]) + after, c, offsets=offsets, **options)


def test_each_request_gets_what_its_own_call_gives(implementation):
    given = packed([7, 0, 3, 9], [1, 5, 0, 1], 16, rope=Rope(8))
    out, cache = assert_agrees(given, implementation)
    for i in (0, 1, 3):
        own = slice(*given["offsets"][i : i + 2])
        alone = {name: given[name][:, own] for name in "qkv"} | {"rope": Rope(8)}
        rows = [jax.tree.map(lambda x, i=i: x[i : i + 1], each) for each in (given["cache"], cache)]
        assert_close((out[:, own], rows[1]), call(alone | {"cache": rows[0]}, implementation), 1e-5)
    assert not out[:, :2].any()
    assert not out[:, -3:].any()


SCORES = {
    "window": 50,
    "softcap": 4.0,
    "sinks": lambda rng: normal(rng, 4),
    "alibi_slopes": np.float32([0.01, 0.02, 0.0, 0.05]),
}
MIXED = {
    "paged": {"page": 16, "rope": Rope(64)},
    "ring": {"ring": True, "c": 48, "rope": Rope(12)},
    "plain": {"p": 128},
    "int8": {"cells": "int8"},
    "options": SCORES | {"rope": Rope(64), "positions": lambda rng: rng.integers(0, 99, (1, 91), np.int32)},
    "float32": SCORES | {"dtype": "float32", "page": 16},
    "cross": {"cross": True},
}


@pytest.mark.hopper
@pytest.mark.parametrize("options", MIXED.values(), ids=MIXED)
def test_prompts_beside_requests_of_one_token(implementation, options):
    options = {"c": 320, "p": 64, "dtype": "bfloat16"} | options
    assert_agrees(packed([290, 20, 5, 0, 130, 64], [1, 70, 0, 9, 5, 1], **options), implementation)


@pytest.mark.hopper
def test_more_requests_than_a_block_has_threads(implementation):
    counts = np.zeros(300, np.int32)
    counts[[0, 31, 32, 255, 256, 299]] = [9, 1, 10, 9, 11, 9]
    assert_agrees(packed([3] * 300, counts, 16, h=2, g=1, p=8, dtype="bfloat16"), implementation)


@pytest.mark.parametrize("count", [0, 1, 12])
def test_a_single_request(implementation, count):
    assert_agrees(packed([200], [count], 256, after=12 - count, p=64, dtype="bfloat16"), implementation)


def test_each_request_has_its_own_gain(implementation):
    given, rng = packed([5, 0, 9], [1, 12, 2], 16, dtype="bfloat16"), np.random.default_rng(1)
    gains = {name: Affine(given[name], gain=normal(rng, (3, 1, given[name].shape[2], 16))) for name in "qv"}
    assert_agrees(given | gains, implementation)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_wild_offsets_are_clipped(implementation, dtype):
    for offsets in ([-INT_MAX, 1, 38, 20, INT_MAX], [9, 3, -1, 10, 10], [INT_MAX, 0, 5, 9, 40], [0] * 5):
        given = arguments([3, 0, 7, 20], 40, 64, p=64, dtype=dtype, offsets=np.int32(offsets))
        assert np.isfinite(np.float32(assert_agrees(given, implementation)[0])).all()


@pytest.mark.hopper
def test_a_wild_table_spoils_only_its_own_requests(implementation):
    given = packed([20, 20, 3, 3], [1, 1, 30, 30], 48, before=0, after=0, p=64, dtype="bfloat16", page=16)
    given["cache"].table[[0, 2], 1] = [INT_MAX, -INT_MAX]
    out, _ = assert_agrees(given, implementation)
    assert np.isnan(np.float32(out[0, :, 0, 0])).nonzero()[0].tolist() == [0, *range(15, 32)]


def test_an_overrun_spoils_only_its_own_request(implementation):
    given = packed([64, 3, 60, 0], [1, 1, 20, 18], 64, before=0, after=0, p=64, dtype="bfloat16")
    out, _ = assert_agrees(given, implementation)
    assert np.isnan(np.float32(out[0, :, 0, 0])).nonzero()[0].tolist() == [0, *range(6, 22)]


@pytest.mark.parametrize(("s", "t"), [(0, 3), (2, 0)])
def test_no_requests_or_no_tokens(implementation, s, t):
    out, cache = call(arguments([3] * s, t, 8, offsets=np.zeros(s + 1, np.int32)), implementation)
    np.testing.assert_array_equal(out, np.zeros((1, t, 4, 16)))
    assert cache.lengths.tolist() == [3] * s


def test_append_stores_what_attending_does(implementation):
    given = packed([4, 0, 9], [1, 12, 3], 16, dtype="bfloat16", page=4, rope=Rope(8))
    options = {"offsets": given["offsets"], "rope": given["rope"], "implementation": implementation}
    assert_close(given["cache"].append(given["k"], given["v"], **options), call(given, implementation)[1], 0)


@pytest.mark.anywhere
@pytest.mark.parametrize("layout", [{"ring": True}, {"page": 4}], ids=["ring", "paged"])
def test_gradients(implementation, layout):
    given = packed([14 if "ring" in layout else 9, 2, 0, 5], [3, 1, 0, 2], 12, **layout)
    cache = given["cache"]

    def flat(op):
        def attend(q, k, v, keys, values, **options):
            old = jax.tree.map(jnp.asarray, dataclasses.replace(cache, keys=keys, values=values))
            out, new = op(q, k, v, old, rope=Rope(8), **options)
            return out, new.keys, new.values

        return attend

    operands = {name: given[name] for name in "qkv"} | {"keys": cache.keys, "values": cache.values}
    operands["sinks"] = np.float32([0, 1, -1, 2])
    ops = flat(jax_ssm.decode_attention), flat(jax_ssm.reference.decode_attention)
    assert_matches(*ops, operands, offsets=given["offsets"], implementation=implementation)


def test_vmap(implementation):
    calls = [packed([9, 2], counts, 16) for counts in ([1, 5], [4, 2])]
    mapped = jax.vmap(functools.partial(jax_ssm.decode_attention, implementation=implementation))
    assert_close(jax.jit(mapped)(**stacked(calls)), stacked([call(x, implementation) for x in calls]), 1e-5)


def test_requests_are_not_padded_to_the_length_of_the_row(implementation):
    s, t = 256, 2048
    given = arguments([0] * s, t, t, h=8, g=1, page=64, offsets=np.arange(s + 1, dtype=np.int32))
    step = jax.jit(functools.partial(jax_ssm.decode_attention, implementation=implementation), donate_argnames="cache")
    assert step.lower(**given).compile().memory_analysis().temp_size_in_bytes < s * given["q"].nbytes / 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": np.int32([1])}, "lengths does not work with offsets"),
        ({"mask": np.ones(8, bool)}, "mask does not work with offsets"),
        ({"bias": np.ones(8, np.float32)}, "bias does not work with offsets"),
        ({"beams": np.zeros((1, 2, 8), np.int32)}, "beams does not work with offsets"),
        ({"head_mask": np.ones(4, bool)}, "head_mask does not work with offsets"),
        ({"return_weights": True}, "return_weights does not work with offsets"),
        ({"q": np.ones((2, 7, 4, 16), np.float32)}, "offsets needs a batch of 1, but q has 2 rows"),
        ({"offsets": np.int32([[0, 1, 2]])}, "offsets has shape"),
        ({"offsets": np.int32([0, 1])}, "cache.keys has shape"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments(changes, message):
    with pytest.raises((ValueError, TypeError), match=f"^decode_attention: {message}"):
        jax_ssm.decode_attention(**packed([3, 0], [1, 1], 8) | changes)
