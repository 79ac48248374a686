"""`decode_attention` under JAX's transformations, and its laws."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ssm
from jax_ssm import Affine, KVCache, Rope
from tests.attention.calls import arguments, call
from tests.support.accuracy import LIMITS, assert_close, assert_matches, normal, stacked


@pytest.mark.anywhere
@pytest.mark.parametrize("layout", [{}, {"ring": True}, {"page": 4}], ids=["plain", "ring", "paged"])
def test_gradients(implementation, layout):
    lengths, rng = np.int32([3, 1]), np.random.default_rng(1)
    given = arguments([14 if "ring" in layout else 9, 2], 3, 12, lengths=lengths, **layout)
    cache = given["cache"]

    def flat(op):
        def attend(q, k, v, keys, values, gain, **options):
            old = jax.tree.map(jnp.asarray, dataclasses.replace(cache, keys=keys, values=values))
            out, new = op(q, Affine(k, gain=gain), v, old, rope=Rope(8, scale=1.2), softcap=4.0, **options)
            return out, new.keys, new.values

        return attend

    operands = {name: np.nan_to_num(given[name]) for name in "qkv"} | {"keys": cache.keys, "values": cache.values}
    shapes = {"gain": (2, 1, 2, 16), "bias": (4, 3, 12), "sinks": (4,), "alibi_slopes": (4,)}
    operands |= {name: normal(rng, shape, scale=0.5) for name, shape in shapes.items()}
    ops = flat(jax_ssm.decode_attention), flat(jax_ssm.reference.decode_attention)
    assert_matches(*ops, operands, lengths=lengths, implementation=implementation)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("ring", [False, True], ids=["plain", "ring"])
def test_tokens_in_a_scan_equal_one_call(implementation, dtype, ring):
    given = arguments([4, 0], 40, 24 if ring else 44, p=32, dtype=dtype, ring=ring, rope=Rope(32))

    def step(cache, token):
        q, k, v = (x[:, None] for x in token)
        out, cache = jax_ssm.decode_attention(q, k, v, cache, rope=given["rope"], implementation=implementation)
        return cache, out[:, 0]

    cache, outs = jax.lax.scan(step, given["cache"], [given[name].swapaxes(0, 1) for name in "qkv"])
    assert_close((outs.swapaxes(0, 1), cache), call(given, implementation), LIMITS[dtype][0])


def test_append_stores_what_attending_does_and_lengths_roll_back(implementation):
    given = arguments([4, 0], 6, 16, dtype="bfloat16", page=4, rope=Rope(8, scale=1.2), lengths=np.int32([6, 3]))
    out, cache = call(given, implementation)
    options = {"lengths": given["lengths"], "rope": given["rope"], "implementation": implementation}
    assert_close(given["cache"].append(given["k"], given["v"], **options), cache, 0)
    again, _ = call(given | {"cache": dataclasses.replace(cache, lengths=given["cache"].lengths)}, implementation)
    np.testing.assert_array_equal(again, out)


@pytest.mark.parametrize("page", [None, 4], ids=["folded", "a pool each"])
def test_vmap(implementation, page):
    calls = [arguments(past, 2, 16, page=page) for past in ([9, 2], [0, 13], [5, 5])]
    mapped = jax.vmap(functools.partial(jax_ssm.decode_attention, rope=Rope(8), implementation=implementation))
    got = jax.jit(mapped)(**stacked(calls))
    want = [call(each | {"rope": Rope(8)}, implementation) for each in calls]
    assert_close(got, stacked(want), 1e-5)


@pytest.mark.parametrize("layout", [{}, {"page": 16}, {"cells": "int8"}], ids=["plain", "paged", "int8"])
def test_a_donated_cache_is_never_copied(cuda, layout):
    given = arguments([9, 2], 1, 2**16, dtype="bfloat16", **layout)
    step = jax.jit(functools.partial(jax_ssm.decode_attention, implementation=cuda), donate_argnames="cache")
    memory, size = step.lower(**given).compile().memory_analysis(), given["cache"].keys.nbytes
    assert memory.alias_size_in_bytes >= 2 * size
    assert memory.temp_size_in_bytes < size / 4


def test_memory_does_not_grow_with_tokens_times_cells(implementation):
    t, h = 8192, 4
    q, k = (jax.ShapeDtypeStruct((1, t, heads, 16), jnp.float32) for heads in (h, 1))

    def loss(q, k, v):
        cache = KVCache.zeros(1, t, 1, 16, jnp.float32)
        return jnp.square(jax_ssm.decode_attention(q, k, v, cache, implementation=implementation)[0]).sum()

    memory = jax.jit(jax.grad(loss, (0, 1, 2))).lower(q, k, k).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * h * t * t / 4


def test_the_same_bits_on_every_run(cuda):
    given = arguments([900, 33, 500], 1, 1024, p=64, dtype="bfloat16")
    np.testing.assert_array_equal(call(given, cuda)[0], call(given, cuda)[0])
