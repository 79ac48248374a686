"""What a run of tokens leaves of the convolution's state, for splitting time among devices."""

import jax.numpy as jnp
from jax import Array

from jax_ssm._core.sequences.context import Memory
from jax_ssm._core.sequences.xla import select


def _push_out(count: Array, window: Array) -> Array:
    """Drops each row's `count` oldest inputs, and leaves zeros where the new ones go."""
    left = jnp.zeros_like(window)
    for i in range(window.shape[1]):
        left = select(count == i, jnp.pad(window[:, i:], [(0, 0), (0, i), (0, 0)]), left)
    return left


WINDOW = Memory(lambda local, operands, real: real.sum(axis=1), _push_out)
