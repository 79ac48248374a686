"""An affine map by two scalars."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def scale_shift(x: ArrayLike, scale: ArrayLike, shift: ArrayLike = 0.0) -> Array:
    """The mathematics of `jax_ssm.scale_shift`."""
    x = jnp.asarray(x)
    return (x.astype(jnp.promote_types(x.dtype, jnp.float32)) * scale + shift).astype(x.dtype)
