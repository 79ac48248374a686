"""Each mistake gets a message that starts with the op's name and names the argument."""

import dataclasses

import jax
import numpy as np
import pytest

import jax_ssm
from jax_ssm import Affine, KVCache, Rope
from tests.attention.calls import arguments

GOOD = arguments([3, 0], 2, 8)
CACHE = GOOD["cache"]


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": zeros(2, 2, 4)}, "q has shape"),
        ({"q": zeros(2, 2, 4, 16, dtype="int32")}, "q has dtype int32"),
        ({"q": zeros(2, 2, 3, 16)}, "does not divide the 3 heads"),
        ({"k": zeros(2, 1, 2, 16)}, "k has shape"),
        ({"k": None}, "one of k and v is None"),
        ({"k": None, "v": None, "window": 3}, "window and alibi_slopes"),
        ({"k": None, "v": None, "rope": Rope(8)}, "Pass positions"),
        ({"v": Affine(GOOD["v"], bias=zeros(3, 16))}, "v.bias has shape"),
        ({"cache": (CACHE.keys, CACHE.values)}, "Pass a jax_ssm.KVCache"),
        ({"cache": KVCache.zeros(2, 8, 2, 8)}, "cache.keys has shape"),
        ({"cache": dataclasses.replace(CACHE, key_scale=0.5)}, "has a key_scale"),
        ({"cache": dataclasses.replace(KVCache.paged(zeros(2, 2, dtype="int32"), 4, 4, 2, 16), ring=True)}, "ring"),
        ({"lengths": zeros(2)}, "lengths has dtype float32"),
        ({"rope": Rope(32)}, "rope.dim is 32"),
        ({"rope": Rope(8, scale=0)}, "rope.scale is 0"),
        ({"positions": zeros(2, 2, dtype="int32")}, "only rope uses it"),
        ({"window": 0}, "window is 0"),
        ({"softcap": -1.0}, "softcap is -1.0"),
        ({"mask": zeros(8)}, "mask has dtype float32"),
        ({"bias": zeros(2, 4, 2, 7)}, "bias has shape"),
        ({"sinks": zeros(2)}, "sinks has shape"),
        ({"beams": zeros(1, 2, 8, dtype="int32")}, "beams is given with 2 new tokens"),
        ({"implementation": "triton"}, "implementation"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments(changes, message):
    with pytest.raises((ValueError, TypeError), match=f"^decode_attention: .*{message}"):
        jax_ssm.decode_attention(**GOOD | changes)


@pytest.mark.parametrize("given", [arguments([3], 1, 8, cells="int8"), GOOD | {"out_scale": 2.0}], ids=["in", "out"])
def test_eight_bits_refuse_differentiation(given):
    with pytest.raises(ValueError, match=r"^decode_attention: .*has no gradient"):
        jax.grad(lambda q: jax_ssm.decode_attention(**given | {"q": q})[0].astype("float32").sum())(given["q"])


def test_a_head_size_past_the_kernels_is_named():
    with pytest.raises(ValueError, match=r"^decode_attention: .*p is 12"):
        jax_ssm.decode_attention(**arguments([3], 1, 8, p=12), implementation="cuda")
