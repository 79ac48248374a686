"""`project` in `jax.numpy`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_ssm._core.call import Arrays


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
    wide = jnp.promote_types(kernels[0].dtype, jnp.float32)
    if gate is not None:
        x = x.astype(wide) * jax.nn.silu(gate.astype(wide))
    if scale is not None:
        grouped = x.astype(wide).reshape(*x.shape[:-1], settings.groups, x.shape[-1] // settings.groups)
        grouped *= lax.rsqrt(jnp.mean(grouped * grouped, axis=-1, keepdims=True) + settings.epsilon)
        x = grouped.reshape(x.shape) * scale.astype(wide)
    x = x.astype(kernels[0].dtype)

    # XLA merges products that share an operand by joining their weights, on every call. The barrier hides the sharing.
    copies = lax.optimization_barrier([x] * len(kernels)) if len(kernels) > 1 else [x]
    results = {}
    for i, (x, kernel) in enumerate(zip(copies, kernels, strict=True)):
        dtype = jnp.promote_types(kernel.dtype, settings.dtype)
        y = jnp.dot(
            x,
            kernel,
            precision=precision(x.dtype),
            preferred_element_type=dtype,
            out_sharding=_product_sharding(x, kernel),
        )
        y = (y + weights[f"bias{i}"] if f"bias{i}" in weights else y).astype(settings.dtype)
        results[f"y{i}"] = y if residual is None else residual + y
    return results


def precision(dtype: np.dtype) -> lax.Precision | None:
    """Float32 means float32, unless the user has set `jax.default_matmul_precision`."""
    chosen = jax.config.jax_default_matmul_precision is not None  # type: ignore[attr-defined]
    return None if chosen or dtype.itemsize < 4 else lax.Precision.HIGHEST


def matrices(operands: Arrays) -> list[Array]:
    return [operands[f"kernel{i}"] for i in range(sum(name.startswith("kernel") for name in operands))]


def _product_sharding(x: Array, kernel: Array) -> NamedSharding | None:
    """Explicit axes need one stated: the rows as in `x`, and the columns as in `kernel` on the axes that are left."""
    left, right = jax.typeof(x).sharding, jax.typeof(kernel).sharding
    mesh = right.mesh if left.mesh.empty else left.mesh
    if not mesh.explicit_axes:
        return None
    rows = tuple(left.spec)[: x.ndim - 1]
    columns = tuple(axis for axis in jax.tree.leaves(tuple(right.spec)[1:]) if axis not in jax.tree.leaves(rows))
    return NamedSharding(mesh, PartitionSpec(*rows, columns or None))
