"""Values and sizes at which attention kernels have gone wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ssm
from tests.flash_attention.calls import assert_agrees, both_passes, ids, operands, real_tokens
from tests.support.accuracy import LIMITS, assert_close, in_float64, normal

pytestmark = pytest.mark.hopper

T = 200
GAPS = {"segment_ids": ids([(-1, 3), (0, 50), (-1, 20), (0, 60), (1, 40), (-1, 27)])}
INT32 = np.iinfo(np.int32)


def cotangent(xs):
    return normal(np.random.default_rng(1), xs["q"].shape, xs["q"].dtype)


def test_padding_gives_exact_zeros_whatever_it_holds(implementation):
    padding, runs = ~real_tokens(1, T, **GAPS), []
    for filler in (0, np.nan, np.inf, 3e38):
        xs = operands(1, T)
        d_out = cotangent(xs)
        for x in (*xs.values(), d_out):
            x[padding] = filler
        runs.append(both_passes(xs, d_out, GAPS, implementation=implementation))
    for name, clean in runs[0].items():
        assert not clean[padding].any()
        for run in runs[1:]:
            np.testing.assert_array_equal(run[name], clean, err_msg=name)


def test_the_same_bits_on_every_run(implementation):
    xs = operands(1, T, **GAPS)
    first, second = (both_passes(xs, cotangent(xs), GAPS, implementation=implementation) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.gpu
@pytest.mark.parametrize("p", [64, 128, 256])
def test_the_same_bits_on_a_busy_card(cuda, p):
    layout = {"segment_ids": np.cumsum(np.random.default_rng(0).random((2, 2047)) < 1 / 500, axis=1, dtype=np.int32)}
    xs = jax.device_put(operands(2, 2047, 16, 2, p))
    d_out = jax.device_put(cotangent(xs))
    first = both_passes(xs, d_out, layout, implementation=cuda)
    for _ in range(3):
        again = both_passes(xs, d_out, layout, implementation=cuda)
        assert all(np.array_equal(first[name], again[name]) for name in first)


@pytest.mark.parametrize("where", ["q", "k", "v", "d_out"])
def test_a_nan_stays_in_its_sequence(implementation, where):
    layout, own = {"offsets": np.int32([0, 40, 90, T])}, slice(40, 90)
    xs = operands(1, T, 1)
    clean = both_passes(xs, cotangent(xs), layout, implementation=implementation)
    for value in (np.nan, np.inf):
        given = operands(1, T, 1) | {"d_out": cotangent(xs)}
        given[where][0, [40, 70, 89], 0, 3] = value
        got = both_passes({name: given[name] for name in "qkv"}, given["d_out"], layout, implementation=implementation)
        for name in clean:
            np.testing.assert_array_equal(np.delete(got[name], own, 1), np.delete(clean[name], own, 1), err_msg=name)
        if np.isnan(value):  # nor is it hidden
            assert where == "d_out" or np.isnan(got["out"][0, 70]).any()
            assert np.isnan(got["d_q"][0, 70]).any()


def test_a_nan_stays_in_its_row(implementation):
    xs = operands(3, 40, 1)
    d_out = cotangent(xs)
    clean = both_passes(xs, d_out, {}, implementation=implementation)
    for x in (*xs.values(), d_out):
        x[1] = np.nan
    got = both_passes(xs, d_out, {}, implementation=implementation)
    for name in clean:
        np.testing.assert_array_equal(got[name][::2], clean[name][::2], err_msg=name)


@pytest.mark.parametrize(("dtype", "sizes"), [("bfloat16", (1e3, 1e6, 1e15)), ("float16", (4e3,))])
def test_huge_scores(implementation, dtype, sizes):
    for size in sizes:
        for negative in (False, True):
            xs = operands(1, 150, 1, dtype=dtype)
            for name, sign in (("q", -1), ("k", 1)):
                x = np.float32(xs[name])
                xs[name][...] = size * (sign * np.abs(x) if negative else x)
            got = both_passes(xs, cotangent(xs), {}, implementation=implementation)
            assert_close(got["out"], in_float64(lambda xs: jax_ssm.reference.attention(**xs), xs), LIMITS[dtype][0])
            assert all(np.isfinite(x).all() for x in got.values())


def test_huge_scores_that_tie(implementation):
    """Their logarithm of the sum is lost if it is added to the greatest score."""
    xs = operands(1, 150, 1)
    xs["q"][...] = xs["k"][...] = 2.0**20
    got = both_passes(xs, cotangent(xs), {}, implementation=implementation)
    weights = np.tril(np.ones((150, 150))) / np.arange(1, 151)[:, None]
    assert_close(got["out"][0, :, 0], weights @ np.float64(xs["v"][0, :, 0]), LIMITS["bfloat16"][0])
    assert_close(got["d_v"][0, :, 0], weights.T @ np.float64(cotangent(xs)[0, :, 0]), LIMITS["bfloat16"][1])


def test_wild_lengths(implementation):
    assert_agrees(implementation, (4, 40, 1), [{"lengths": np.int32([INT32.min, -1, 41, INT32.max])}], window=9)


def test_wild_offsets(implementation):
    rows = [INT32.min, 7, INT32.max, 3], [INT32.max, 0, 5, 9], [-9, -3, 30, -1], [30, 20, 10, 35], [0, 0, 0, 0]
    assert_agrees(implementation, (1, 40, 1), [{"offsets": np.int32(row)} for row in rows], causal=False, window=9)


@pytest.mark.parametrize(("t", "window"), [(1, None), (70, 1)])
def test_a_query_that_sees_only_itself(implementation, t, window):
    xs = operands(2, t, 1)
    got = both_passes(xs, cotangent(xs), {}, implementation=implementation, window=window)
    np.testing.assert_array_equal(got["out"], np.float32(xs["v"]))
    np.testing.assert_array_equal(got["d_v"], np.float32(cotangent(xs)))
    assert max(np.abs(got[name]).max() for name in ("d_q", "d_k")) < 1e-4


@pytest.mark.parametrize(("b", "t", "h"), [(0, 5, 2), (2, 0, 2), (2, 5, 0)])
def test_empty_axes(implementation, b, t, h):
    xs = operands(b, t, h)
    got = both_passes(xs, cotangent(xs), {"segment_ids": np.zeros((b, t), np.int32)}, implementation=implementation)
    assert (got["out"].shape, got["d_k"].shape) == (xs["q"].shape, xs["k"].shape)
    assert not got["d_v"].any()


def test_offsets_of_no_sequence(implementation):
    xs = operands(1, 5)
    got = both_passes(xs, cotangent(xs), {"offsets": np.int32([2])}, implementation=implementation)
    assert not any(x.any() for x in got.values())


@pytest.mark.gpu
def test_more_rows_than_a_grid_has(cuda):
    assert_agrees(cuda, (65_537, 3, 1, 1, 8))


@pytest.mark.large
def test_past_2_to_the_31_elements(cuda):
    """The last document of a row of 2³¹ + 2²⁶ elements equals a call of its own."""
    t, h, p, tail = 2**19, 33, 128, 256
    xs = operands(1, tail, h, h, p)
    d_out = cotangent(xs)

    @jax.jit
    def last_document(xs, d_out):
        xs, d_out = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (t - tail, 0), (0, 0), (0, 0)]), (xs, d_out))
        documents = jnp.arange(t, dtype=jnp.int32)[None] // tail
        out, pull = jax.vjp(lambda xs: jax_ssm.attention(**xs, segment_ids=documents, implementation=cuda), xs)
        return jax.tree.map(lambda x: x[:, -tail:], {"out": out} | {f"d_{n}": x for n, x in pull(d_out)[0].items()})

    assert_close(last_document(xs, d_out), both_passes(xs, d_out, {}, implementation=cuda), 1e-3)
