"""An affine map by two scalars."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ssm.reference._recurrence import widen


def scale_shift(x: ArrayLike, scale: ArrayLike, shift: ArrayLike = 0.0) -> Array:
    """The mathematics of `jax_ssm.scale_shift`."""
    inputs, factor, term = widen(x, scale, shift)
    return (inputs * factor + term).astype(jnp.asarray(x).dtype)
