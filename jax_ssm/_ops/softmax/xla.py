"""`softmax` in `jax.numpy`."""

import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import widest


def forward(*, x: Array, scale: float, mask: Array | None = None, slopes: Array | None = None) -> Arrays:
    dtype = widest(jnp.float32, x, mask, slopes)
    logits = x.astype(dtype) * scale
    if mask is not None and mask.dtype == bool:
        logits = jnp.where(mask, logits, -jnp.inf)
    elif mask is not None:
        logits = jnp.where(mask == -jnp.inf, -jnp.inf, logits + bias(mask.astype(dtype), slopes))
    top = lax.stop_gradient(logits.max(axis=-1, keepdims=True, initial=-jnp.inf))
    weights = jnp.exp(logits - jnp.where(top == -jnp.inf, 0, top))
    total = weights.sum(axis=-1, keepdims=True)
    y = weights / jnp.where(total == 0, 1, total)
    # This changes no value. It stops the cotangent where y is 0, which is infinite if the caller takes log(y).
    return {"y": jnp.where(y == 0, 0, y).astype(x.dtype)}


def bias(mask: Array, slopes: Array | None) -> Array:
    """What a floating mask adds to the logits that it keeps, and 0 for the others."""
    finite = jnp.where(mask == -jnp.inf, 0, mask)
    return finite if slopes is None else slopes.astype(mask.dtype) * finite
