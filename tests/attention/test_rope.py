"""`Rope` on its own, against values that are worked out by hand."""

import pickle

import numpy as np
import pytest

from jax_ssm import Rope

X = np.float32([1, 2, 3, 4, 5, 6]).reshape(1, 1, 1, 6)
QUARTER_TURN_AND_NONE = {
    "frequencies": {"frequencies": np.float32([np.pi / 2, 0])},
    "tables": {"cos": np.float32([[1, 1], [0, 1]]), "sin": np.float32([[0, 0], [1, 0]])},
}


@pytest.mark.parametrize("angles", QUARTER_TURN_AND_NONE)
@pytest.mark.parametrize(("interleaved", "want"), [(False, [-6, 4, 2, 8, 5, 6]), (True, [-4, 2, 6, 8, 5, 6])])
def test_scale_multiplies_only_the_first_dim_features(angles, interleaved, want):
    rope = Rope(4, interleaved=interleaved, scale=2, **QUARTER_TURN_AND_NONE[angles])
    np.testing.assert_allclose(rope(X, np.int32([1])).ravel(), want, rtol=1e-6)


def test_a_rope_that_was_pickled_without_a_scale_has_none():
    old = Rope(4)
    del vars(old)["scale"]
    positions = np.int32([3])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(old))(X, positions), Rope(4)(X, positions))
