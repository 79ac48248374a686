"""The values of lengths, offsets and slots."""

import numpy as np

INT_MAX = 2**31 - 1


def ints(values):
    return np.array(values, np.int32)
