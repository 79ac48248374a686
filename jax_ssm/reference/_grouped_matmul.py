"""The product of each group of rows with a matrix of its own."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ssm._core.checks import Arguments
from jax_ssm.reference._recurrence import widen


def grouped_matmul(x: ArrayLike, weights: ArrayLike, group_sizes: ArrayLike) -> Array:
    """The mathematics of `jax_ssm.grouped_matmul`."""
    x = jnp.asarray(x)
    rows, matrices = widen(x, jnp.asarray(weights).astype(x.dtype))
    index = jnp.arange(len(rows), dtype=jnp.int32)[:, None]

    def add_group(carry: tuple[Array, Array], group: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        (y, start), (matrix, size) = carry, group
        end = start + size.clip(0, len(rows) - start)
        own = (start <= index) & (index < end)
        product = jnp.dot(jnp.where(own, rows, 0), matrix, precision=lax.Precision.HIGHEST)
        return (jnp.where(own, product, y), end), None

    sizes = Arguments("reference").indices("group_sizes", group_sizes)
    zeros = jnp.zeros((len(rows), matrices.shape[2]), rows.dtype)
    return lax.scan(add_group, (zeros, jnp.int32(0)), (matrices, sizes))[0][0].astype(x.dtype)
