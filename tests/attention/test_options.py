"""Every option against the reference. The sizes reach each kernel, with rows that blocks share and that they own."""

import dataclasses

import numpy as np
import pytest

from jax_ssm import Affine, Rope, alibi_slopes
from tests.attention.calls import arguments, assert_agrees
from tests.support.accuracy import normal

BF16, F16, FP8 = {"dtype": "bfloat16"}, {"dtype": "float16"}, "float8_e4m3fn"


def ints(*values):
    return np.array(values, np.int32)


def noise(*shape, dtype="float32"):
    return lambda rng: normal(rng, shape, dtype)


def coins(*shape):
    return lambda rng: rng.random(shape) < 0.7


def draws(low, high, *shape):
    return lambda rng: rng.integers(low, high, shape, np.int32)


def tables(dim, positions, **options):
    angles = np.arange(positions)[:, None] * 100.0 ** -np.linspace(0, 1, dim // 2)
    return Rope(dim, cos=np.float32(np.cos(angles)), sin=np.float32(np.sin(angles)), **options)


def scores(b, h, t, c):
    """Everything that changes a score."""
    slopes = np.asarray(alibi_slopes(h)) / 8
    return {
        "mask": coins(b, 1, t, c),
        "bias": noise(h, 1, c),
        "alibi_slopes": slopes,
        "softcap": 3.0,
        "sinks": noise(h),
    }


def with_affine(call, int8):
    rng = np.random.default_rng(2)
    for name in "qkv":
        x = call[name]
        b, _, heads, p = x.shape
        value, scale = (rng.integers(-128, 128, x.shape, np.int8), 1 / 64) if int8 else (x, 0.75)
        bias, gain = normal(rng, (heads, p), x.dtype, 0.3), 1 + normal(rng, (b, 1, heads, p), scale=0.1)
        call[name] = Affine(value, scale=np.float32(scale), bias=bias, gain=gain)
    return call


def counted_as(call, dtype):
    return call | {name: dataclasses.replace(call[name], dtype=dtype) for name in "qk"}


CASES = {
    "ragged step": lambda: arguments([700, 0, 63, 64, 200], 1, 768, h=8, p=128, **BF16, rope=Rope(128)),
    "one long row": lambda: arguments([1000], 1, 1024, h=7, g=1, p=64, **F16, scale=0.2),
    "lone row, eight groups": lambda: arguments(
        [700], 1, 1024, h=32, g=8, p=128, **BF16, rope=Rope(128), sinks=noise(32)
    ),
    "lone draft": lambda: arguments([130], 3, 200, h=4, p=200, **F16, lengths=ints(2), page=8),
    "lone narrow row": lambda: arguments([300], 1, 600, h=6, p=48, **BF16),
    "lone finished row": lambda: arguments([300], 1, 320, p=128, **BF16, lengths=ints(0)),
    "lone overrun": lambda: arguments([319], 2, 320, p=128, **BF16),
    "finished rows": lambda: arguments([90, 5, 130], 1, 160, h=2, p=160, **BF16, lengths=ints(1, 0, 1)),
    "draft": lambda: arguments(
        [62, 126, 3], 4, 140, h=8, p=80, **BF16, lengths=ints(4, 3, 0), rope=tables(32, 140, scale=0.8)
    ),
    "many heads a group": lambda: arguments([300, 17], 1, 320, h=24, g=1, p=64, **BF16, rope=Rope(64)),
    "float32 step": lambda: arguments([100, 31], 1, 128, p=40, rope=Rope(20, interleaved=True, scale=1.3)),
    "float32 wide": lambda: arguments([40, 0], 20, 64, p=256, lengths=ints(20, 9), rope=Rope(20)),
    "float32 prefill": lambda: arguments([0, 50], 150, 200, p=64, lengths=ints(150, 133), rope=Rope(64, base=5e5)),
    "far positions": lambda: arguments([3], 2, 8, rope=Rope(16), positions=ints([100_003, 2**24 + 6])),
    "frequencies": lambda: arguments([9, 2], 3, 16, rope=Rope(8, frequencies=np.float32([1, 0.3, 0.02, 0]))),
    "scaled rope step": lambda: arguments([90, 3], 2, 96, p=64, **BF16, rope=Rope(32, scale=1.3), sinks=noise(4)),
    "proportional rope step": lambda: arguments(
        [90, 3], 1, 96, **BF16, rope=Rope(16, frequencies=np.float32([1, 0.3, 0, 0, 0, 0, 0, 0]))
    ),
    "window step": lambda: arguments([300, 20], 1, 320, p=64, **BF16, window=100),
    "ring step": lambda: arguments(
        [1000, 20, 150], 1, 150, p=64, **BF16, ring=True, rope=Rope(64), return_weights=True
    ),
    "ring step, fused": lambda: arguments([1000, 149, 150], 1, 150, p=128, **F16, ring=True, window=400),
    "ring draft": lambda: arguments(
        [37, 3], 5, 12, ring=True, lengths=ints(5, 4), return_weights=True, **scores(2, 4, 5, 12)
    ),
    "paged step": lambda: arguments([250, 16, 0], 1, 256, p=128, **BF16, page=16, rope=Rope(128)),
    "paged, odd pages": lambda: arguments([20, 7], 9, 35, page=5, window=12, return_weights=True),
    "int8 step": lambda: arguments([400, 100], 1, 512, h=8, p=128, **BF16, cells="int8"),
    "int8 wide, paged": lambda: arguments([100, 15], 2, 128, p=160, **F16, cells="int8", page=16, mask=coins(128)),
    "fp8 step": lambda: arguments([300, 1], 1, 320, p=64, **BF16, cells=FP8, sinks=noise(4)),
    "fp8 ring": lambda: arguments([300, 9], 3, 40, p=48, **F16, cells=FP8, ring=True),
    "fp8 prefill": lambda: arguments([30, 0], 40, 80, p=24, **BF16, cells=FP8),
    "int8, odd size": lambda: arguments([30, 0], 1, 40, p=24, **BF16, cells="int8"),
    "float32 on int8": lambda: arguments([30, 0], 2, 40, cells="int8"),
    "float32 on bfloat16": lambda: arguments([30, 0], 3, 40, cells="bfloat16"),
    "float16 on float32": lambda: arguments([30, 0], 1, 40, **F16, cells="float32"),
    "scores step": lambda: arguments([190, 40], 1, 200, p=64, **BF16, **scores(2, 4, 1, 200)),
    "scores prefill": lambda: arguments([10, 0], 140, 150, **scores(2, 4, 140, 150), return_weights=True),
    "16-bit scores prefill": lambda: arguments([20], 70, 96, p=64, **BF16, **scores(1, 4, 70, 96)),
    "cross prefill, head mask": lambda: arguments(
        [200, 0], 80, 256, p=128, **F16, cross=True, head_mask=np.bool_([1, 0, 1, 1])
    ),
    "16-bit bias": lambda: arguments([10, 0], 30, 50, **F16, bias=noise(2, 4, 30, 50, dtype="float16")),
    "head mask": lambda: arguments(
        [70, 9], 2, 80, **BF16, head_mask=np.bool_([[0, 0, 1, 0], [1] * 4]), return_weights=True
    ),
    "beams": lambda: arguments([70] * 3 + [9] * 3, 1, 80, p=64, **BF16, beams=draws(-1, 4, 2, 3, 80), rope=Rope(32)),
    "beams in a ring": lambda: arguments([50, 50], 1, 12, ring=True, beams=draws(0, 2, 1, 2, 12)),
    "beams on pages": lambda: arguments([21, 21], 1, 24, page=4, beams=draws(0, 2, 1, 2, 24)),
    "cross step": lambda: arguments([150, 0], 1, 160, p=64, **BF16, cross=True, mask=coins(2, 1, 1, 160)),
    "cross ring": lambda: arguments(
        [30, 4], 5, 10, cross=True, ring=True, rope=Rope(16), positions=draws(0, 50, 2, 5), return_weights=True
    ),
    "affine": lambda: with_affine(arguments([20, 3], 3, 32, rope=tables(12, 32, interleaved=True)), int8=False),
    "affine, odd rope": lambda: with_affine(arguments([20, 3], 1, 32, p=24, rope=Rope(20)), int8=False),
    "int8 in and out": lambda: with_affine(arguments([20, 3], 1, 32, **BF16, out_scale=np.float32(90)), int8=True),
    "affine step": lambda: with_affine(arguments([90, 3], 2, 96, p=64, **BF16, rope=Rope(64)), int8=True),
    "odd rope step": lambda: arguments([90, 3], 1, 96, p=24, **F16, rope=Rope(20)),
    "interleaved step": lambda: arguments(
        [90], 2, 96, p=32, **F16, rope=Rope(24, interleaved=True), positions=ints([7, 10**5])
    ),
    "capped step": lambda: arguments(
        [190, 40], 3, 200, p=64, **BF16, softcap=3.0, alibi_slopes=np.float32([0.1, 0, 0.02, 1])
    ),
    "sixteen new tokens": lambda: arguments([250, 0], 16, 300, h=2, p=256, **BF16, lengths=ints(16, 7), rope=Rope(256)),
    "int8 draft, paged": lambda: arguments([127, 15], 2, 160, p=176, **F16, cells="int8", page=16, rope=Rope(64)),
    "plain cross step": lambda: arguments([150, 0], 2, 160, p=64, **BF16, cross=True),
    "affine dtypes": lambda: (
        counted_as(with_affine(arguments([20, 3], 2, 32), int8=True), np.float32)
        | {"v": normal(np.random.default_rng(3), (2, 2, 2, 16))}
    ),
}

# These take Hopper's prefill, and the general kernel on other cards.
PREFILL = {
    "empty cache": lambda: arguments([0], 300, 300, h=4, g=1, p=128, **BF16),
    "continued": lambda: arguments(
        [130, 0, 7], 100, 256, h=7, g=1, p=64, **F16, lengths=ints(100, 41, 0), rope=Rope(48, scale=1.2)
    ),
    "paged, window": lambda: arguments([200, 5], 90, 320, p=96, **BF16, page=16, window=150, sinks=noise(4)),
    "ring": lambda: arguments([500, 0], 200, 140, h=2, g=1, p=64, **BF16, ring=True),
    "cross": lambda: arguments([200, 0], 80, 256, h=2, g=1, p=128, **F16, cross=True),
    "capped": lambda: arguments([150], 40, 192, h=2, g=1, **BF16, softcap=3.0, alibi_slopes=np.float32([0.1, 0.02])),
    "overrun": lambda: arguments([100, 0], 80, 150, p=64, **BF16),
    "more jobs than blocks": lambda: arguments(
        [0, 140, 3] * 6, 70, 216, h=8, g=4, **BF16, lengths=ints(*[70, 5, 0, 65, 64, 33] * 3)
    ),
    "wide": lambda: arguments([10], 70, 96, h=2, g=1, p=224, **F16, window=50),
    "widest, paged": lambda: arguments([170, 0], 70, 240, h=2, g=1, p=256, **BF16, page=16, lengths=ints(70, 9)),
    "whole tiles in a window": lambda: arguments([700], 40, 768, h=4, g=1, p=72, **F16, window=600),
    "ungrouped": lambda: arguments([5, 0], 150, 160, h=2, g=2, p=136, **BF16, lengths=ints(150, 129)),
    "heads across jobs": lambda: arguments([3], 45, 48, h=7, g=1, p=128, **BF16),
    "more heads than a job has": lambda: arguments([9], 3, 16, h=150, g=1, **BF16),
    "widest, rotated": lambda: arguments([30], 50, 96, h=3, g=1, p=256, **BF16, rope=Rope(64)),
    "interleaved": lambda: arguments(
        [0], 70, 96, h=1, g=1, p=128, **F16, rope=Rope(120, interleaved=True), positions=ints(np.arange(70)[::-1] * 9)
    ),
    "odd rope": lambda: arguments([4], 40, 64, p=64, **BF16, rope=Rope(20)),
}


@pytest.mark.parametrize("case", CASES)
def test_equals_the_reference(case, implementation):
    assert_agrees(CASES[case](), implementation)


@pytest.mark.hopper
@pytest.mark.parametrize("case", PREFILL)
def test_prefill_equals_the_reference(case, implementation):
    assert_agrees(PREFILL[case](), implementation)
