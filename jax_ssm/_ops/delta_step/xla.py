"""`mixer_step` and `layer_step` in `jax.numpy`."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.dtypes import widest


def gates(a: Array, b: Array, A_log: Array, dt_bias: Array, negative_eigenvalues: bool) -> tuple[Array, Array]:
    """`log_decay` and `beta`, in at least float32."""
    dtype = widest(jnp.float32, a, A_log)
    rate, bias = (x.astype(dtype)[None, None] for x in (A_log, dt_bias))
    beta = jax.nn.sigmoid(b.astype(dtype))
    return -jnp.exp(rate) * jax.nn.softplus(a.astype(dtype) + bias), 2 * beta if negative_eigenvalues else beta
