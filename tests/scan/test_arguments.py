"""The errors for operands that do not fit together. Those of the sequence options are in tests/recurrent."""

import numpy as np
import pytest

from tests.scan.subject import SUBJECT


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": ones(2, 5)}, ValueError, "x has shape"),
        ({"x": np.ones((2, 5, 24), np.int32)}, TypeError, "x has dtype int32"),
        ({"dt": ones(2, 24, 5)}, ValueError, "dt has shape"),
        ({"A": ones(24)}, ValueError, "A has shape"),
        ({"B": ones(2, 16, 5)}, ValueError, "B has shape"),
        ({"C": ones(2, 5, 5, 16)}, ValueError, "C has 5 groups"),
        ({"B": ones(2, 5, 2, 16), "C": ones(2, 5, 3, 16)}, ValueError, "C has shape"),
        ({"D": ones(24, 1)}, ValueError, "D has shape"),
        ({"z": ones(2, 5, 12)}, ValueError, "z has shape"),
        ({"dt_limit": (1.0, 0.5)}, ValueError, "dt_limit"),
    ],
)
def test_bad_operands(changes, error, message):
    with pytest.raises(error, match=f"^selective_scan: {message}"):
        SUBJECT(SUBJECT.operands(2, 5) | changes)
