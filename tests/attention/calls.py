"""Makes the arguments of `decode_attention`, and compares a call with the reference in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_ssm
from jax_ssm import KVCache
from tests.support.accuracy import LIMITS, assert_close, normal, remembered


def arguments(
    past, t, c, *, h=4, g=2, p=16, dtype="float32", cells=None, ring=False, page=None, cross=False, seed=0, **options
):
    """One row for each of `past`. Unused cells and padding hold NaN. An option may be a function of a generator."""
    rng, b, cells = np.random.default_rng(seed), len(past), jnp.dtype(cells or dtype)
    past = np.array(past, np.int32)
    options = {name: x(rng) if type(x).__name__ == "function" else x for name, x in options.items()}

    def new(heads):
        if "offsets" in options:
            x, bounds = normal(rng, (1, t, heads, p), dtype), np.maximum.accumulate(options["offsets"].clip(0, t))
            x[:, : bounds[0]] = x[:, bounds[-1] :] = np.nan
            return x
        x = normal(rng, (b, t, heads, p), dtype)
        x[np.arange(t) >= options.get("lengths", np.full(b, t))[:, None]] = np.nan
        return x

    scales = {}
    if cells.itemsize == 1:
        scales = {"key_scale": np.float32(2.0 ** -(4 + np.arange(g) % 2)), "value_scale": np.float32(1 / 32)}

    def old():
        x = normal(rng, (b, c, g, p), scale=24 if scales else 1)
        x[np.arange(c) >= past[:, None]] = 127 if cells == np.int8 else np.nan
        return (x.clip(-128, 127) if cells == np.int8 else x).astype(cells)

    keys, values, table = old(), old(), None
    if page:
        order = rng.permutation(b * c // page)
        keys, values = (x.reshape(-1, page, g, p)[order] for x in (keys, values))
        table = np.argsort(order).reshape(b, -1).astype(np.int32)
    cache = KVCache(keys, values, past, ring=ring, table=table, **scales)
    return {"q": new(h), "k": None if cross else new(g), "v": None if cross else new(g), "cache": cache} | options


def split(arguments):
    """The traced arguments, and the static ones."""
    static = {name: x for name, x in arguments.items() if isinstance(x, bool | int | float)}
    return {name: x for name, x in arguments.items() if name not in static}, static


def call(arguments, implementation):
    traced, static = split(arguments)
    return _compiled(**static, implementation=implementation)(**traced)


def expected(arguments):
    """The reference's results. A cache narrower than the inputs stays so, since tokens are attended as stored."""
    traced, static = split(arguments)
    return remembered(_reference(**static), traced)


@functools.lru_cache(2)
def _reference(**static):
    return functools.partial(_in_float64, jax.jit(functools.partial(jax_ssm.reference.decode_attention, **static)))


def _in_float64(reference, traced):
    cache = traced.pop("cache")
    traced = jax.tree.map(lambda x: np.float64(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, traced)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, reference(**traced, cache=cache))


@functools.lru_cache(2)
def _compiled(**static):
    return jax.jit(functools.partial(jax_ssm.decode_attention, **static))


def assert_agrees(arguments, implementation):
    """Checks every result against the reference, and returns them."""
    got, want = call(arguments, implementation), expected(arguments)
    q = arguments["q"]
    dtype = np.dtype(
        q.dtype or ("bfloat16" if q.value.dtype == np.int8 else q.value.dtype) if hasattr(q, "gain") else q.dtype
    )
    limit = LIMITS[dtype.name][0]
    if "out_scale" in arguments:
        assert got[0].dtype == np.int8
        difference = np.abs(np.int32(got[0]) - want[0])  # a value near a tie may round either way
        assert difference.max() <= 1
        assert difference.mean() <= limit * np.abs(np.int32(want[0])).mean()
    else:
        assert got[0].dtype == dtype
        assert_close(got[0], want[0], limit)
    assert jax.tree.map(lambda x: x.dtype, got[1]) == jax.tree.map(lambda x: x.dtype, arguments["cache"])
    np.testing.assert_array_equal(got[1].lengths, want[1].lengths)
    assert_close(got[1], want[1], limit)
    assert_close(got[2:], want[2:], limit)
    return got
