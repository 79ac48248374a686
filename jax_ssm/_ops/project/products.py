"""The products of one input with several matrices, arranged so that XLA moves few bytes."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_ssm._core.precision import linear_precision
from jax_ssm._core.sharding import spans_devices

_NARROW = 8  # with this many times more rows than columns, a matrix's product costs what it costs to read the input


def products(x: Array, kernels: Sequence[Array], dtype: np.dtype, copies: Sequence[Array] = ()) -> list[Array]:
    """`[x @ kernel for kernel in kernels]`, in `dtype`. Products after the first read any `copies` of `x`."""
    narrow = [i for i, kernel in enumerate(kernels) if kernel.shape[1] * _NARROW <= kernel.shape[0]]
    ends = list(itertools.accumulate(kernels[i].shape[1] for i in narrow))
    if len(narrow) < 2 or math.prod(x.shape[:-1]) < ends[-1] or spans_devices([x, *kernels]):
        return _apart(x, kernels, dtype, copies)
    # Joining these costs less than reading `x`, and writing its gradient, once for each.
    wide = [i for i in range(len(kernels)) if i not in narrow]
    # Without the barriers, XLA joins the matrices, and the results' gradients, anew for each product that reads them.
    joined = lax.optimization_barrier(jnp.concatenate([kernels[i] for i in narrow], 1))
    *results, rest = _apart(x, [*(kernels[i] for i in wide), joined], dtype, copies)
    rest = lax.optimization_barrier(rest)
    found = dict(zip(wide + narrow, results + jnp.split(rest, ends[:-1], axis=-1), strict=True))
    return [found[i] for i in range(len(kernels))]


def _apart(x: Array, kernels: Sequence[Array], dtype: np.dtype, copies: Sequence[Array]) -> list[Array]:
    # XLA merges products that share an operand by joining their weights, on every call. The barrier hides the sharing.
    inputs = _behind_barrier([x, *copies, *[x] * len(kernels)][: len(kernels)]) if len(kernels) > 1 else [x]
    return [_product(each, kernel, dtype) for each, kernel in zip(inputs, kernels, strict=True)]


@jax.custom_jvp
def _behind_barrier(xs: list[Array]) -> list[Array]:
    return lax.optimization_barrier(xs)


@_behind_barrier.defjvp
def _without_barrier(primals: tuple[list[Array]], tangents: tuple[list[Array]]) -> tuple[list[Array], list[Array]]:
    """With no barrier on the way back, XLA adds the products' gradients before it sums them across devices."""
    return _behind_barrier(*primals), tangents[0]


def _product(x: Array, kernel: Array, dtype: np.dtype) -> Array:
    sharding = _product_sharding(x, kernel)
    return jnp.dot(x, kernel, precision=linear_precision(x.dtype), preferred_element_type=dtype, out_sharding=sharding)


def _product_sharding(x: Array, kernel: Array) -> NamedSharding | None:
    """Explicit axes need one stated: the rows as in `x`, and the columns as in `kernel` on the axes that are left."""
    left, right = jax.typeof(x).sharding, jax.typeof(kernel).sharding
    mesh = right.mesh if left.mesh.empty else left.mesh
    if not mesh.explicit_axes:
        return None
    rows = tuple(left.spec)[: x.ndim - 1]
    columns = tuple(axis for axis in jax.tree.leaves(tuple(right.spec)[1:]) if axis not in jax.tree.leaves(rows))
    return NamedSharding(mesh, PartitionSpec(*rows, columns or None))
