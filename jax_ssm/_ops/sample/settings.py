"""One request's settings as a row of 32-bit words, so that a batch's settings reach the device in one transfer."""

import numpy as np
from jax import Array, lax

# Zero turns each setting off, so a row of zeros is greedy. `Settings` in ffi/sample/params.h has the same fields.
FIELDS = np.dtype(
    [
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("logprobs", np.int32),  # how many to report: 1 for the token's own, and 1 more for each of the likeliest
        ("key_high", np.uint32),
        ("key_low", np.uint32),
    ]
)
NAMES = FIELDS.names or ()
WORDS = len(NAMES)

MAX_LOGPROBS = 20  # the most of the likeliest tokens that a row can report
NOT_FINITE = -1  # stands for the token that could not be chosen, because a logit was NaN or infinite


def pack(**values: float) -> np.ndarray:
    """The int32 `(WORDS,)` row with these fields, and zero in the others."""
    row = np.zeros(1, FIELDS)
    for name, value in values.items():
        row[name] = value
    return row.view(np.int32)


def unpack(settings: Array) -> dict[str, Array]:
    """Each field of `(b, WORDS)` as a column, `(b, 1)`."""
    return {name: lax.bitcast_convert_type(settings[:, i : i + 1], FIELDS[name]) for i, name in enumerate(NAMES)}
