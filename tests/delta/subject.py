"""Random operands for `gated_delta_rule`. The values are named `x`, as the tests of all recurrent ops expect."""

import functools

import jax.numpy as jnp
import numpy as np

import jax_ssm
from tests.support.accuracy import LIMITS, normal
from tests.support.recurrent import Subject

# The delta rule amplifies rounding more than a scan does. docs/accuracy.md derives these limits.
_LIMITS = LIMITS | {"bfloat16": (7.6e-3, 1.1e-2, 1.9e-2), "float16": (9.5e-4, 1.4e-3, 2.4e-3)}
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


def _with_x_for_v(f):
    @functools.wraps(f)
    def call(x, *, q, k, beta, log_decay=None, **options):
        return f(q, k, x, log_decay, beta, **options)

    return call


OP, REFERENCE = map(_with_x_for_v, (jax_ssm.gated_delta_rule, jax_ssm.reference.gated_delta_rule))


def subject(h=4, p=16, g=2, n=16, *, normalize=True, gated=True):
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

    return Subject(
        OP, REFERENCE, tokens, lambda rng: {}, {"normalize": normalize}, (h, p, n), limits=_LIMITS, gpu_only=_GPU_ONLY
    )


SUBJECT = subject()
