"""The precision of matrix products in XLA. A GPU's default, TF32, holds 16-bit inputs exactly, but not wider ones."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike


def precision_for(dtype: DTypeLike) -> lax.Precision:
    """Of a product inside a scan or attention, whose inputs have this dtype."""
    return lax.Precision.HIGHEST if jnp.dtype(dtype).itemsize > 2 else lax.Precision.DEFAULT


def linear_precision(dtype: DTypeLike) -> lax.Precision | None:
    """Of a product with weights. Float32 means float32, unless the user has set `jax.default_matmul_precision`."""
    chosen = jax.config.jax_default_matmul_precision is not None  # type: ignore[attr-defined]
    return None if chosen or jnp.dtype(dtype).itemsize < 4 else lax.Precision.HIGHEST
