"""The rules of `slots`, for a layer that takes a state's rows out of a pool before it calls an op on them."""

import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.sequences.xla import select
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._mesh import MeshAxes, Role, explicit_sharding


def read_rows(state: Array, roles: tuple[Role, ...], batch: Batch, mesh_axes: MeshAxes | None) -> tuple[Array, Array]:
    """Each sequence's row, and the state to pass to `write_rows`."""
    if batch.slots is None:
        return state, state
    slots, sharding = batch.slots[0], explicit_sharding(state, mesh_axes, *roles)
    rows = state.at[slots].get(mode="fill", fill_value=jnp.nan, out_sharding=sharding)
    # The barrier puts the read before the write. Without it XLA may copy the pool, to fuse the read into its user.
    return lax.optimization_barrier((select(slots >= 0, rows, 0), state))


def write_rows(state: Array, rows: Array, roles: tuple[Role, ...], batch: Batch, mesh_axes: MeshAxes | None) -> Array:
    """The state with each sequence's row stored."""
    if batch.slots is None:
        return rows
    sharding = explicit_sharding(state, mesh_axes, *roles)
    return state.at[batch.slots[1]].set(rows, mode="drop", wrap_negative_indices=False, out_sharding=sharding)
