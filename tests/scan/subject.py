"""Random operands for `selective_scan`."""

import numpy as np

import jax_ssm
from tests.support.accuracy import normal
from tests.support.recurrent import Subject


def subject(d=24, n=16, B="token", C="token", g=2):
    """`B` and `C` are each "token", "group" or "channel"."""
    forms, per_token = {"B": B, "C": C}, {"token": (n,), "group": (g, n)}

    def tokens(rng, b, t, dtype):
        shapes = dict.fromkeys(["x", "dt", "z"], (d,))
        shapes |= {name: per_token[form] for name, form in forms.items() if form in per_token}
        return {name: normal(rng, (b, t, *shape), dtype) for name, shape in shapes.items()}

    def weights(rng):
        # Elements forget within a few tokens or over hundreds, so that the states between chunks count.
        A, bias = -rng.permutation(np.geomspace(0.05, 8, d * n)).reshape(d, n), rng.uniform(-4, 0, d)
        constant = {name: normal(rng, (d, n)) for name, form in forms.items() if form == "channel"}
        return {"A": A.astype(np.float32), "D": normal(rng, d), "dt_bias": bias.astype(np.float32)} | constant

    op, reference = jax_ssm.selective_scan, jax_ssm.reference.selective_scan
    return Subject(op, reference, tokens, weights, {"dt_softplus": True}, (d, n))


SUBJECT = subject()
