"""`decode_attention` shards on batch and heads, and its cache stays where it is."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ssm
from jax_ssm import Rope
from tests.attention.calls import arguments, expected
from tests.support.accuracy import assert_close
from tests.support.meshes import collectives, cpu_mesh, place, run

PAST = [9, 2, 0, 5]


def specs_of(given, rows, groups):
    cache, tokens = given["cache"], P(rows, None, groups)
    cells = tokens if cache.table is None else P(None, None, groups)
    table = None if cache.table is None else P(rows)
    cache = dataclasses.replace(cache, keys=cells, values=cells, lengths=P(rows), table=table)
    return {"q": P(rows, None, "model"), "k": tokens, "v": tokens, "cache": cache, "sinks": P("model")}


def attend(given):
    return jax_ssm.decode_attention(**given, rope=Rope(8))


def call_with(g, c=12, **layout):
    return arguments(PAST, 2, c, h=8, g=g, sinks=np.linspace(-1, 1, 8, dtype=np.float32), **layout)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("g", "page"), [(4, None), (2, None), (4, 4)], ids=["a group a shard", "fewer groups", "paged"]
)
def test_no_communication_and_no_copy(g, page, mode):
    given, mesh = call_with(g, page=page), cpu_mesh(mode, data=2, model=4)
    placed = place(mesh, given, specs_of(given, None if page else "data", "model" if g == 4 else None))
    cache = placed.pop("cache")
    with jax.set_mesh(mesh):
        compiled = (
            jax.jit(lambda cache, xs: attend(xs | {"cache": cache}), donate_argnums=0).lower(cache, placed).compile()
        )
    assert collectives(compiled) == []
    assert compiled.memory_analysis().alias_size_in_bytes >= 2 * cache.keys.addressable_shards[0].data.nbytes
    assert_close(compiled(cache, placed), expected(given | {"rope": Rope(8)}), 1e-5)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("g", [4, 2])
def test_gradients_gather_nothing(g, mode):
    def gradients(given):
        return jax.grad(lambda xs: (attend(given | xs)[0] ** 2).sum())({name: given[name] for name in "qkv"})

    given, mesh = call_with(g), cpu_mesh(mode, data=2, model=4)
    want = jax.jit(gradients)(given)
    with jax.set_mesh(mesh):
        got, found = run(gradients, place(mesh, given, specs_of(given, "data", "model" if g == 4 else None)))
    assert_close(got, want, 1e-5)
    assert found == ([] if g == 4 else [("all-reduce", given["k"].size // 2)] * 2)


def test_inside_shard_map():
    given, mesh = call_with(4), cpu_mesh("explicit", data=2, model=4)
    specs = specs_of(given, "data", "model")
    manual = jax.shard_map(attend, mesh=mesh, in_specs=(specs,), out_specs=(specs["q"], specs["cache"]))
    got, found = run(manual, place(mesh, given, specs))
    assert_close(got, expected(given | {"rope": Rope(8)}), 1e-5)
    assert found == []


@pytest.mark.parametrize("g", [4, 2])
def test_the_cuda_lowering_holds_a_call_at_shard_shapes(g, cuda_calls):
    given, mesh = call_with(g), cpu_mesh("explicit", data=2, model=4)
    with jax.set_mesh(mesh):
        (call,) = cuda_calls(attend, place(mesh, given, specs_of(given, "data", "model" if g == 4 else None)))
    assert "tensor<2x2x2x16xf32>" in call
    assert f"tensor<2x12x{1 if g == 4 else g}x16xf32>" in call
    assert "output_operand_alias" in call


@pytest.mark.parametrize(("mode", "g"), [("auto", 4), ("explicit", 2)])
def test_a_packed_call_shards_on_heads(mode, g):
    given = arguments(PAST, 9, 16, h=8, g=g, sinks=np.zeros(8, np.float32), offsets=np.int32([0, 1, 6, 6, 8]))
    mesh, specs = cpu_mesh(mode, data=2, model=4), specs_of(given, None, "model" if g == 4 else None)
    with jax.set_mesh(mesh):
        got, found = run(attend, place(mesh, given, specs | {"offsets": P()}))
    assert_close(got, expected(given | {"rope": Rope(8)}), 1e-5)
    assert found == []


def test_offsets_that_are_sharded_are_gathered():
    mesh, x, offsets = cpu_mesh("explicit", data=2), np.ones((1, 5, 1, 8), np.float32), np.int32([0, 1, 4, 4])
    with jax.set_mesh(mesh):
        cache, offsets = jax_ssm.KVCache.zeros(3, 4, 1, 8), place(mesh, offsets, P("data"))
        assert jax.jit(jax_ssm.KVCache.append)(cache, x, x, offsets=offsets).lengths.tolist() == [1, 3, 0]
        assert jax.jit(jax_ssm.attention)(x, x, x, offsets=offsets)[0, :, 0, 0].tolist() == [1, 1, 1, 1, 0]


def test_offsets_that_xla_splits_unevenly():
    def append(cache, x, counts):
        return cache.append(x, x, offsets=jnp.pad(counts, (1, 0)) * jnp.arange(5)).lengths

    mesh, x = cpu_mesh("auto", data=2), np.ones((1, 9, 1, 8), np.float32)
    with jax.set_mesh(mesh):
        counts = place(mesh, np.int32([2, 2, 2, 2]), P("data"))
        assert jax.jit(append)(jax_ssm.KVCache.zeros(4, 4, 1, 8), x, counts).tolist() == [2, 2, 2, 2]
