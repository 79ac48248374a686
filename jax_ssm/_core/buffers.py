"""The types of the results and scratch that a `cuda.py` asks XLA for."""

import jax
import jax.numpy as jnp
from jax import Array

Buffers = dict[str, jax.ShapeDtypeStruct | None]  # None for one that the handler does not get


def buffer_like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
