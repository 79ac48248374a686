"""No integer argument changes its value on the way to 32 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ssm._core.checks import Arguments

check = Arguments("op")
INT_MAX = 2**31 - 1


@pytest.mark.parametrize(
    "value",
    [
        np.array([0, 2**31 + 5]),
        np.array([-(2**31) - 1, 0]),
        np.array([2**32], np.uint64),
        np.int64(2**32),
        2**31,
        [[0, 2**31]],
        [2**70],
        [np.array([0]), np.array([2**32])],
    ],
    ids=repr,
)
@pytest.mark.parametrize("convert", [check.array, check.indices], ids=["array", "indices"])
def test_integers_that_would_wrap_are_refused(convert, value):
    with pytest.raises(ValueError, match=r"^op: ids holds -?\d{10,}, which does not fit in u?int32"):
        convert("ids", value)


def test_unsigned_indices_must_fit_in_int32():
    with pytest.raises(ValueError, match="ids holds 2147483648, which does not fit in int32"):
        check.indices("ids", np.array([2**31], np.uint32))


def test_a_list_is_checked_beside_a_tracer():
    with pytest.raises(ValueError, match="ids holds 4294967296"):
        jax.eval_shape(lambda i: check.indices("ids", [i, np.int64(2**32)]), 0)


@pytest.mark.parametrize("value", [[-INT_MAX - 1, INT_MAX], np.array([INT_MAX], np.uint64), np.zeros(0, int)], ids=repr)
def test_integers_that_fit_keep_their_values(value):
    indices = check.indices("ids", value)
    assert indices.dtype == np.int32
    assert indices.tolist() == list(value)


def test_traced_indices_past_int32_stay_out_of_range():
    convert = jax.jit(lambda ids: check.indices("ids", ids))
    assert convert(jnp.array([1, 2**31 + 5], jnp.uint32)).tolist() == [1, INT_MAX]
    with jax.enable_x64(True):
        assert convert(np.array([-(2**32), 2**32])).tolist() == [-INT_MAX - 1, INT_MAX]


def test_segment_ids_of_64_bits_stay_apart_where_jax_has_them():
    with jax.enable_x64(True):
        assert check.segment_ids(np.array([2**32, 2**33])).tolist() == [2**32, 2**33]
