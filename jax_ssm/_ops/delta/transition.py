"""What a run of tokens does to the state that it starts from: it multiplies each head's by an n x n matrix."""

import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import at_least_float32, widest
from jax_ssm._core.sequences.context import Local, Memory


def _matrix(local: Local, operands: Arrays, real: Array) -> Array:
    """The state that the rule makes of the identity, when every value is zero."""
    (b, t, h, _), n, dtype = operands["x"].shape, operands["k"].shape[3], operands["x"].dtype
    identity = jnp.broadcast_to(jnp.eye(n, dtype=at_least_float32(dtype)), (b, h, n, n))
    return local(operands | {"x": jnp.zeros_like(operands["x"], shape=(b, t, h, n)), "state": identity})[1]


def _product(left: Array, right: Array) -> Array:
    dtype = widest(left, right)
    return jnp.matmul(left.astype(dtype), right.astype(dtype), precision=lax.Precision.HIGHEST)


TRANSITION = Memory(_matrix, lambda matrix, state: _product(state, matrix), _product)
