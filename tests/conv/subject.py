"""Random operands for `causal_conv1d`."""

import jax_ssm
from tests.support.accuracy import normal
from tests.support.recurrent import Subject


def subject(d=24, k=4):
    def tokens(rng, b, t, dtype):
        return {"x": normal(rng, (b, t, d), dtype)}

    def weights(rng):
        return {"weight": normal(rng, (k, d), scale=k**-0.5), "bias": normal(rng, d)}

    op, reference = jax_ssm.causal_conv1d, jax_ssm.reference.causal_conv1d
    return Subject(op, reference, tokens, weights, {"activation": "silu"}, (k - 1, d), state_dtype=None)


SUBJECT = subject()
