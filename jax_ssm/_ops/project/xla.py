"""`project` in `jax.numpy`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import at_least_float32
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
        x = grouped.reshape(x.shape) * scale.astype(wide)
    x = x.astype(kernels[0].dtype)

    results = {}
    for i, y in enumerate(products(x, kernels, jnp.promote_types(kernels[0].dtype, settings.dtype))):
        y = (y + weights[f"bias{i}"] if f"bias{i}" in weights else y).astype(settings.dtype)
        results[f"y{i}"] = y if residual is None else residual + y
    return results


def matrices(operands: Arrays) -> list[Array]:
    return [operands[f"kernel{i}"] for i in range(sum(name.startswith("kernel") for name in operands))]
