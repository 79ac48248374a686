"""The dtypes that mixed operands, sums and states are computed in."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def widest(*values: Any) -> jnp.dtype:
    """The dtype that holds all these arrays and dtypes, also under strict dtype promotion. None is skipped."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*(value for value in values if value is not None))


def at_least_float32(dtype: DTypeLike) -> jnp.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(dtype, jnp.float32)
