"""`project` in `jax.numpy`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import at_least_float32, widest
from jax_ssm._ops.project.products import products


class Settings(NamedTuple):
    epsilon: float
    groups: int
    offset: float
    dtype: np.dtype  # of the outputs, before the residual
    multiplier: float  # of the outputs, as they are added to the residual


def forward(
    copies: Sequence[Array] = (),
    /,
    *,
    x: Array,
    settings: Settings,
    gate: Array | None = None,
    scale: Array | None = None,
    residual: Array | None = None,
    **weights: Array,
) -> Arrays:
    """`weights` are "kernel0", "bias0", "kernel1" and so on, and the results "y0", "y1" and so on."""
    kernels = matrices(weights)
    x = gate_and_normalize(x, gate, scale, settings.epsilon, settings.groups, settings.offset, dtype=kernels[0].dtype)

    results = {}
    for i, y in enumerate(products(x, kernels, widest(kernels[0].dtype, settings.dtype), copies)):
        y = plus(y, weights.get(f"bias{i}")).astype(settings.dtype)
        results[f"y{i}"] = add_residual(y, residual, settings.multiplier)
    return results


def gate_and_normalize(
    x: Array,
    gate: Array | None,
    scale: ArrayLike | None = None,
    epsilon: float = 0.0,
    groups: int = 1,
    offset: float = 0.0,
    *,
    dtype: DTypeLike,
) -> Array:
    """The input of the products, in `dtype`. Without a `scale` there is no norm."""
    wide = at_least_float32(dtype)
    if gate is not None:
        x = x.astype(wide) * jax.nn.silu(gate.astype(wide))
    if scale is not None:
        x = rms_norm(x.astype(wide), scale, epsilon, groups, offset)
    return x.astype(dtype)


def rms_norm(x: Array, scale: ArrayLike | None, epsilon: float, groups: int = 1, offset: float = 0.0) -> Array:
    """Normalises each of `groups` runs of the last axis, in the dtype of `x`."""
    grouped = x if groups == 1 else x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    x = (grouped * lax.rsqrt(jnp.mean(grouped * grouped, axis=-1, keepdims=True) + epsilon)).reshape(x.shape)
    if scale is None:
        return x
    factor = jnp.asarray(scale).astype(x.dtype)
    return x * lax.broadcast_to_rank(factor + offset if offset else factor, x.ndim)


def add_residual(y: Array, residual: Array | None, multiplier: float) -> Array:
    return plus(y if multiplier == 1 else y.astype(widest(y, residual)) * multiplier, residual)


def plus(y: Array, term: Array | None) -> Array:
    """`y + term` in the wider dtype, if there is a term."""
    if term is None:
        return y
    dtype = widest(y, term)
    return y.astype(dtype) + lax.broadcast_to_rank(term.astype(dtype), y.ndim)


def matrices(operands: Arrays) -> list[Array]:
    return [operands[f"kernel{i}"] for i in range(sum(name.startswith("kernel") for name in operands))]
