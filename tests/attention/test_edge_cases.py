"""Inputs that have broken other libraries' attention, and indices that lead nowhere."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ssm
from jax_ssm import KVCache, Rope
from tests.attention.calls import arguments, assert_agrees, call
from tests.support.accuracy import DTYPES, LIMITS, assert_close

INT_MAX = 2**31 - 1

# The general kernel, the one for decoding, and Hopper's prefill. The general kernel's 16-bit form reads the cache with
# tiles of another size.
KERNELS = [("float32", 1), ("bfloat16", 1), ("bfloat16", 40)]
each_kernel = pytest.mark.parametrize(("dtype", "t"), KERNELS)
each_way_of_reading = pytest.mark.parametrize(("dtype", "t"), [*KERNELS, ("bfloat16", 20)])


def with_cache(call, **changes):
    return call | {"cache": dataclasses.replace(call["cache"], **changes)}


@each_kernel
def test_an_overrun_spoils_only_its_own_output(implementation, dtype, t):
    given = arguments([200, 7], t, 200, p=64, dtype=dtype)
    out, cache = assert_agrees(given, implementation)
    assert np.isnan(np.float32(out[0])).all()
    assert np.isfinite(np.float32(out[1])).all()
    assert cache.lengths.tolist() == [200 + t, 7 + t]
    np.testing.assert_array_equal(cache.keys[0], given["cache"].keys[0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lengths", [[0, 1], [1], [0]], ids=str)
def test_an_empty_split(implementation, dtype, lengths):
    given = arguments(lengths, 1, 8192, h=2, p=8, dtype=dtype, cross=True)
    out, _ = call(given, implementation)
    want = np.where(np.array(lengths)[:, None, None] > 0, np.float32(given["cache"].values[:, 0]), 0)
    np.testing.assert_allclose(np.float32(out[:, 0]), want, rtol=1e-6)


def test_a_fully_masked_row_gives_zeros_and_zero_gradients(implementation):
    given = arguments([5, 5], 2, 8, mask=np.array([False, True])[:, None, None, None])

    def loss(q, k, v):
        return jax_ssm.decode_attention(**given | {"q": q, "k": k, "v": v}, implementation=implementation)[0].sum()

    assert not call(given, implementation)[0][0].any()
    for gradient in jax.jit(jax.grad(loss, (0, 1, 2)))(*(given[name] for name in "qkv")):
        assert not gradient[0].any()
        assert np.isfinite(gradient).all()
        assert gradient[1].any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nan_in_a_masked_cell_reaches_nothing(implementation, dtype):
    given = arguments([70], 2, 80, dtype=dtype, mask=np.arange(80) % 3 > 0)
    given["cache"].keys[:, :70:3] = given["cache"].values[:, :70:3] = np.nan
    assert np.isfinite(np.float32(assert_agrees(given, implementation)[0])).all()


@each_way_of_reading
def test_wild_lengths(implementation, dtype, t):
    lengths = np.int32([INT_MAX, -INT_MAX, 1, t, t])
    given = arguments([64, 64, 64, 0, 9], t, 64, p=64, dtype=dtype, lengths=lengths, rope=Rope(64))
    out, _ = assert_agrees(with_cache(given, lengths=np.int32([INT_MAX, 64, 5000, -INT_MAX, 9])), implementation)
    assert np.isfinite(np.float32(out[3:])).all()


@each_way_of_reading
def test_wild_pages(implementation, dtype, t):
    given = arguments([70, 16, 30, 30], t, 128, p=64, dtype=dtype, page=16)
    table = given["cache"].table
    table[0, 0], table[1, 1], table[2, 7], table[3, 5:] = INT_MAX, -1, len(given["cache"].keys), -INT_MAX
    out, _ = assert_agrees(given, implementation)
    assert np.isnan(np.float32(out[:2])).all()
    assert np.isfinite(np.float32(out[2:])).all()


def test_wild_beams(implementation):
    beams = np.random.default_rng(1).choice(np.int32([-INT_MAX, -1, 0, 1, 2, INT_MAX]), (2, 2, 40))
    assert_agrees(arguments([30, 30, 9, 9], 1, 40, dtype="bfloat16", beams=beams), implementation)


@each_kernel
def test_wild_positions(implementation, dtype, t):
    angles = np.arange(50, dtype=np.float32)[:, None] * np.linspace(0.01, 1, 8, dtype=np.float32)
    positions = np.int32([-1, 50, INT_MAX, -INT_MAX, 49])[:, None].repeat(t, axis=1)
    rope = Rope(16, cos=np.cos(angles), sin=np.sin(angles))
    out, _ = assert_agrees(arguments([3] * 5, t, 64, dtype=dtype, rope=rope, positions=positions), implementation)
    assert np.isnan(np.float32(out[:4])).all()
    assert np.isfinite(np.float32(out[4])).all()


def test_heads_take_groups_in_runs(implementation):
    v = np.float32([1, 2])[None, None, :, None].repeat(8, axis=3)
    cache = KVCache.zeros(1, 4, 2, 8, jnp.float32)
    out, _ = jax_ssm.decode_attention(np.ones((1, 1, 4, 8), np.float32), v, v, cache, implementation=implementation)
    np.testing.assert_allclose(out[0, 0, :, 0], [1, 1, 2, 2], rtol=1e-6)


@pytest.mark.parametrize("cells", ["int8", "float8_e4m3fn"])
def test_eight_bits_round_to_even_and_saturate(implementation, cells):
    values, stored = {
        "int8": ([0.5, 1.5, 2.5, -2.5, 127.5, 1e4, -1e4, 3], [0, 2, 2, -2, 127, 127, -128, 3]),
        "float8_e4m3fn": ([17, 19, -17, 0, 460, 1e4, -1e4, 3], [16, 20, -16, 0, 448, 448, -448, 3]),
    }[cells]
    k = np.tile(np.float16(values), (1, 1, 1, 2)) / 4
    cache = KVCache.zeros(1, 4, 1, 16, cells, key_scale=0.25, value_scale=0.25)
    out, attended = jax_ssm.decode_attention(0 * k, k, k, cache, implementation=implementation)
    for each in (attended, cache.append(k, k, implementation=implementation)):
        assert np.float32(each.keys[0, 0, 0, :8]).tolist() == stored
    assert np.float32(4 * out[0, 0, 0, :8]).tolist() == stored


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_float8_is_read_exactly(implementation, dtype):
    cells = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).reshape(1, 1, 2, 128)
    cache = KVCache.zeros(1, 1, 2, 128, cells.dtype)
    cache = dataclasses.replace(cache, values=jnp.asarray(cells), lengths=jnp.ones(1, jnp.int32))
    q = jnp.zeros(cells.shape, dtype)
    out, _ = jax_ssm.decode_attention(q, None, None, cache, implementation=implementation)
    np.testing.assert_array_equal(np.float32(out), np.float32(cells))


@pytest.mark.parametrize(("b", "t"), [(0, 1), (2, 0)])
def test_empty_axes(implementation, b, t):
    out, cache = call(arguments([3] * b, t, 8), implementation)
    assert out.shape == (b, t, 4, 16)
    assert cache.lengths.tolist() == [3] * b


@pytest.mark.gpu
@each_kernel
def test_more_rows_than_a_grid_has(cuda, dtype, t):
    b = 65_537
    v = jnp.broadcast_to((jnp.arange(b) % 251).astype(dtype)[:, None, None, None], (b, t, 1, 8))
    q = jnp.zeros((b, t, 2, 8), dtype)
    out, _ = jax_ssm.decode_attention(q, v, v, KVCache.zeros(b, t, 1, 8, dtype), implementation=cuda)
    assert_close(out[:, -1, 1], v[:, -1, 0], 1e-6)


@pytest.mark.large
@pytest.mark.parametrize(("t", "masked"), [(1, False), (1, True), (256, False)])
def test_a_cache_past_32_bit_offsets(cuda, t, masked):
    b, c, g, p = 33, 2**16, 8, 128

    @jax.jit
    def attend():
        cache = dataclasses.replace(KVCache.zeros(b, c, g, p), lengths=jnp.full(b, c - t))
        new = jnp.ones((b, t, g, p), jnp.bfloat16)
        mask = jnp.ones(c, bool) if masked else None
        out, cache = jax_ssm.decode_attention(0 * new, new, new, cache, mask=mask, window=512, implementation=cuda)
        return out[-1, -1], cache.values[-1, -1], cache.values[:, : c - t].max()

    out, last, others = attend()
    assert_close(out, np.full((g, p), t / 512), LIMITS["bfloat16"][0])
    assert (last == 1).all()
    assert others == 0
