"""`project` in `jax.numpy`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import at_least_float32, widest
from jax_ssm._ops.project.products import products


class Settings(NamedTuple):
    epsilon: float
    groups: int
    dtype: np.dtype  # of the outputs, before the residual


def forward(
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
    wide = at_least_float32(kernels[0].dtype)
    if gate is not None:
        x = x.astype(wide) * jax.nn.silu(gate.astype(wide))
    if scale is not None:
        grouped = x.astype(wide).reshape(*x.shape[:-1], settings.groups, x.shape[-1] // settings.groups)
        grouped *= lax.rsqrt(jnp.mean(grouped * grouped, axis=-1, keepdims=True) + settings.epsilon)
        x = grouped.reshape(x.shape) * lax.broadcast_to_rank(scale.astype(wide), x.ndim)
    x = x.astype(kernels[0].dtype)

    results = {}
    for i, y in enumerate(products(x, kernels, widest(kernels[0].dtype, settings.dtype))):
        y = _plus(y, weights.get(f"bias{i}")).astype(settings.dtype)
        results[f"y{i}"] = _plus(y, residual)
    return results


def _plus(y: Array, term: Array | None) -> Array:
    if term is None:
        return y
    dtype = widest(y, term)
    return y.astype(dtype) + lax.broadcast_to_rank(term.astype(dtype), y.ndim)


def matrices(operands: Arrays) -> list[Array]:
    return [operands[f"kernel{i}"] for i in range(sum(name.startswith("kernel") for name in operands))]
