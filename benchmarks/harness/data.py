"""Inputs. They are random, because a GPU multiplies zeros faster than real data."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

_POOL_SIZE = 1_000_003  # a prime, so that no two rows of an array are alike
_POOL = np.random.default_rng(0).standard_normal(_POOL_SIZE, np.float32)
_STARTS = itertools.count(step=104_729)


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _cycle(pool: Array, start: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return pool[(jnp.arange(math.prod(shape), dtype=jnp.uint32) + start) % _POOL_SIZE].astype(dtype).reshape(shape)


def normal(*shape: int, dtype: DTypeLike = jnp.bfloat16) -> Array:
    """Standard normal values. They repeat one pool, which compiles far sooner than a random generator."""
    return _cycle(_POOL, next(_STARTS) % _POOL_SIZE, shape, dtype)


def random_parameters(module: Any) -> list[Array]:
    """Values for the leaves of an abstract module. Matrices are scaled so that activations keep their size."""
    leaves = jax.tree.leaves(module)
    return [normal(*x.shape, dtype=x.dtype) * (x.shape[-2] ** -0.5 if x.ndim > 1 else 1) for x in leaves]


def rates(*shape: int) -> Array:
    """Values of a scan's `A`, spread over [-16, -1] as in a fresh Mamba-2."""
    return jnp.asarray(np.random.default_rng(0).uniform(-16, -1, shape), jnp.float32)


def _document_starts(b: int, t: int, mean_length: int) -> np.ndarray:
    return np.random.default_rng(0).random((b, t)) < 1 / mean_length


def packed_segment_ids(b: int, t: int, mean_length: int) -> Array:
    """Rows full of documents, whose lengths are geometric."""
    return jnp.asarray(_document_starts(b, t, mean_length).cumsum(1), jnp.int32)


def packed_offsets(t: int, mean_length: int) -> Array:
    """The same for one row, as offsets."""
    return jnp.asarray([0, *np.flatnonzero(_document_starts(1, t, mean_length)), t], jnp.int32)
