"""Random operands for `gated_delta_rule`. The values are named `x`, as the tests of all recurrent ops expect."""

import functools

import jax.numpy as jnp
import numpy as np

import jax_ssm
from tests.support.accuracy import LIMITS, normal
from tests.support.recurrent import Subject

_SUMS = ("log_decay", "state")
# These mostly exercise code that all recurrent ops share.
_GPU_ONLY = (
    "test_a_scan_over_layers_stacks_their_pools",
    "test_checkpoint_inside_scan",
    "test_eager_gradients",
    "test_empty_axes",
    "test_lengths",
    "test_many_offsets",
    "test_offsets_that_start_past_whole_chunks_and_pieces",
    "test_vmap_of_grad_and_grad_of_vmap",
)


def limits(n):
    """Rounding counts for more as keys get shorter, until the op turns to float32. docs/accuracy.md derives these."""
    if n < 32:
        return LIMITS
    growth = (1 + 32 / n) ** 0.5
    bfloat16 = (4.4e-3 * growth, 6.4e-3 * growth, 1.9e-2)
    return LIMITS | {"bfloat16": bfloat16, "float16": tuple(limit / 8 for limit in bfloat16)}


def _with_x_for_v(f):
    @functools.wraps(f)
    def call(x, *, q, k, beta, log_decay=None, **options):
        return f(q, k, x, log_decay, beta, **options)

    return call


OP, REFERENCE = map(_with_x_for_v, (jax_ssm.gated_delta_rule, jax_ssm.reference.gated_delta_rule))
# The reference's gradient keeps several states for each token, which takes minutes and tens of GiB on a large call.
# tests/recurrent shows that XLA's chunks agree with it to 1e-13 in float64.
CHUNKED_REFERENCE = functools.partial(OP, implementation="xla")


def subject(h=4, p=16, g=2, n=32, *, normalize=True, gated=True, large=False):
    def tokens(rng, b, t, dtype):
        operands = {"x": normal(rng, (b, t, h, p), dtype), "q": normal(rng, (b, t, g, n), dtype)}
        keys = rng.standard_normal((b, t, g, n))
        if not normalize:  # longer keys would make the state grow
            keys *= rng.uniform(0.5, 1, (b, t, g, 1)) / np.linalg.norm(keys, axis=-1, keepdims=True)
        operands |= {"k": keys.astype(jnp.dtype(dtype)), "beta": rng.uniform(0, 2, (b, t, h)).astype(jnp.dtype(dtype))}
        if gated:
            # Heads forget within a few tokens or over hundreds, so that both ends of a chunk and the states count.
            operands["log_decay"] = -(rng.uniform(0, 2, (b, t, h)) * np.geomspace(0.003, 0.5, h)).astype(np.float32)
        return operands

    reference, options = CHUNKED_REFERENCE if large else REFERENCE, {"normalize": normalize}
    return Subject(
        OP, reference, tokens, lambda rng: {}, options, (h, p, n), limits=limits(n), sums=_SUMS, gpu_only=_GPU_ONLY
    )


SUBJECT = subject()
