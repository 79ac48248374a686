"""Which rows each group has."""

import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.signature import FrozenPlan


def clipped_ends(group_sizes: Array, rows: int) -> Array:
    """The row after each group's last. The sum saturates at `rows`, so no sizes can make it wrap."""
    sizes = group_sizes.clip(0, rows)
    return lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), sizes)


def own_sizes(group_sizes: Array, rows: int, plan: FrozenPlan) -> Array:
    """The groups' sizes within this device's `rows` rows."""
    if not (axes := dict(plan).get("r")):
        return group_sizes
    ends = clipped_ends(group_sizes, rows * lax.axis_size(axes)) - rows * lax.axis_index(axes)
    return jnp.diff(ends.clip(0, rows), prepend=jnp.int32(0))
