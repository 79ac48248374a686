"""Random operands for `ssd`."""

import numpy as np

import jax_ssm
from tests.support.accuracy import normal
from tests.support.recurrent import Subject


def subject(h=4, p=16, g=2, n=16):
    def tokens(rng, b, t, dtype):
        shapes = {"x": (h, p), "dt": (h,), "B": (g, n), "C": (g, n), "z": (h, p)}
        return {name: normal(rng, (b, t, *shape), dtype) for name, shape in shapes.items()}

    def weights(rng):
        # Heads forget within a few tokens or over hundreds, so that both ends of a chunk and the states between count.
        A, bias = -rng.permutation(np.geomspace(0.05, 4, h)), rng.uniform(-3, -1, h)
        return {"A": A.astype(np.float32), "D": normal(rng, h), "dt_bias": bias.astype(np.float32)}

    return Subject(jax_ssm.ssd, jax_ssm.reference.ssd, tokens, weights, {"dt_softplus": True}, (h, p, n))


SUBJECT = subject()
