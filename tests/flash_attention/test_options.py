"""Each option and size of `attention`, with all gradients, against the reference."""

import numpy as np
import pytest

import jax_ssm
from tests.flash_attention.calls import assert_agrees, ids, operands
from tests.support.accuracy import DTYPES, assert_matches

T = 277  # more than two tiles of 128, and odd
LAYOUTS = {
    "plain": [{}],
    "lengths": [{"lengths": np.int32([n])} for n in (T, 200, 128, 1, 0)],
    "segment_ids": [
        {"segment_ids": ids(row)}
        for row in (
            [(0, 100), (1, 1), (2, 27), (0, 149)],  # an id returns, at the start of a tile
            [(-1, 70), (3, 40), (-5, 3), (3, 60), (-1, 10), (4, 50), (-1, 44)],
            [(7, 30), (-1, 230), (7, 17)],  # whole tiles of padding inside a segment
            [(i // 50 if i % 3 else -1, 1) for i in range(T)],
        )
    ],
    "offsets": [{"offsets": np.int32(o)} for o in ([0, 64, 65, 200, T], [5, 5, 140, 140, 260], [130, 131, 9, 500, 0])],
}
MASKS = {
    "causal": {},
    "window": {"window": 70},
    "both ways": {"causal": False},
    "window both ways": {"causal": False, "window": 33},
}


@pytest.mark.hopper
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_masks(implementation, layout, mask):
    assert_agrees(implementation, (1, T, 1), LAYOUTS[layout], **MASKS[mask])


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("h", "g", "p", "dtype"),
    [
        (2, 2, 8, "float16"),
        (8, 1, 64, "bfloat16"),
        (6, 2, 72, "bfloat16"),
        (2, 1, 128, "float16"),
        (1, 1, 256, "bfloat16"),
    ],
)
def test_heads(implementation, h, g, p, dtype):
    layout = {"segment_ids": ids([(0, 75)], [(0, 20), (-1, 5), (1, 50)])}
    assert_agrees(implementation, (2, 75, h, g, p, dtype), [layout])


@pytest.mark.hopper
@pytest.mark.parametrize("scale", [0.0, -0.4])
def test_scale(implementation, scale):
    assert_agrees(implementation, (1, 70), [{"lengths": np.int32([67])}], scale=scale)


@pytest.mark.parametrize("mask", ["causal", "window both ways"])
def test_rows_of_several_blocks_on_xla(mask):
    rows = [(0, 400), (-1, 10), (1, 500), (2, 190)], [(-1, 200), (0, 100), (-1, 500), (0, 300)]
    layouts = [{"segment_ids": ids(*both)} for both in (rows, rows[:1] * 2, [[(0, 1100)], [(-1, 1100)]])]
    assert_agrees("xla", (2, 1100, 2, 1, 4, "float32"), layouts, **MASKS[mask])


def test_any_head_size_on_xla():
    assert_agrees("xla", (2, 9, 3, 3, 5, "float32"), window=2**40)


def test_the_reference_by_hand():
    """With equal scores, a query gives the mean of the values that it sees."""
    q, v = np.zeros((1, 7, 1, 1), np.float32), np.float32([1, 2, np.nan, 6, 10, 20, 40]).reshape(1, 7, 1, 1)
    segment_ids = np.int32([[0, 0, -1, 0, 1, 0, 0]])
    for options, want in [
        ({}, [1, 1.5, 0, 3, 10, 20, 30]),
        ({"window": 2}, [1, 1.5, 0, 4, 10, 20, 30]),
        ({"causal": False}, [3, 3, 0, 3, 10, 30, 30]),
        ({"causal": False, "window": 2}, [1.5, 3, 0, 4, 10, 30, 30]),
    ]:
        got = jax_ssm.reference.attention(q, q, v, segment_ids=segment_ids, **options)
        np.testing.assert_allclose(got.ravel(), want, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_keys_and_values_of_another_dtype(implementation, dtype):
    """These keys are too large for float16."""
    xs = operands(1, 9, dtype="float32")
    xs |= {"q": xs["q"].astype(dtype), "k": 1e6 * xs["k"]}
    assert_matches(jax_ssm.attention, jax_ssm.reference.attention, xs, scale=1e-7, implementation=implementation)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("sizes", "mask"),
    [
        ((2, 1023, 8, 1, 128, "bfloat16"), "causal"),
        ((3, 1500, 6, 2, 64, "float16"), "window"),
        ((2, 1281, 4, 4, 256, "bfloat16"), "causal"),
        ((2, 2049, 3, 1, 72, "bfloat16"), "window both ways"),
        ((1, 2300, 2, 1, 128, "bfloat16"), "causal"),  # more tiles than a warp has lanes
        ((9, 640, 16, 4, 64, "bfloat16"), "causal"),
        ((2, 700, 2, 1, 200, "float16"), "both ways"),
    ],
    ids=str,
)
def test_longer_rows(cuda, sizes, mask):
    rng, shape = np.random.default_rng(0), sizes[:2]
    documents = np.cumsum(rng.random(shape) < 1 / 300, axis=1, dtype=np.int32)
    gaps = np.where(rng.random(shape) < 0.01, -1, documents)
    assert_agrees(cuda, sizes, [{"segment_ids": x} for x in (0 * documents, documents, gaps)], **MASKS[mask])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_xla_is_as_accurate_on_a_gpu(dtype):
    assert_agrees("xla", (1, 1100, 4, 2, 64, dtype))
