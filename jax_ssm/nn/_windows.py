"""Converts between `Mamba2`'s convolution state, `(m, k - 1, h, p + 2n)`, and the three of `causal_conv1d`."""

import jax.numpy as jnp
from jax import Array, lax

from jax_ssm.nn._batch import Batch
from jax_ssm.nn._mesh import MeshAxes, Role, explicit_sharding

_ROLES: tuple[Role, ...] = (None, None, "tensor", None)


def read(state: Array, batch: Batch, mesh_axes: MeshAxes | None) -> tuple[Array, Array]:
    """Each sequence's row, by the rules of `slots`, and the state to pass to `write`."""
    if batch.slots is None:
        return state, state
    slots, sharding = batch.slots[0], explicit_sharding(state, mesh_axes, *_ROLES)
    rows = state.at[slots].get(mode="fill", fill_value=jnp.nan, out_sharding=sharding)
    # The barrier puts the read before the write. Without it XLA may copy the pool, to fuse the read into a later step.
    return lax.optimization_barrier((jnp.where(slots[:, None, None, None] < 0, 0, rows), state))


def write(state: Array, rows: Array, batch: Batch, mesh_axes: MeshAxes | None) -> Array:
    """The state with each sequence's row stored."""
    if batch.slots is None:
        return rows
    sharding = explicit_sharding(state, mesh_axes, *_ROLES)
    return state.at[batch.slots[1]].set(rows, mode="drop", wrap_negative_indices=False, out_sharding=sharding)


def split(rows: Array, head_dim: int, groups: int) -> tuple[Array, Array, Array]:
    """The windows of `x`, `B` and `C`, each `(m, k - 1, channels)`. A group's are the copies of its first head."""
    m, j, h, width = rows.shape
    shared = rows.reshape(m, j, groups, h // groups, width)[:, :, :, 0, head_dim:]
    x, B, C = (
        part.reshape(m, j, part.shape[2] * part.shape[3]) for part in (rows[..., :head_dim], *jnp.split(shared, 2, -1))
    )
    return x, B, C


def join(x: Array, B: Array, C: Array) -> Array:
    """The inverse of `split`, from `(m, k - 1, h, p)` and two of `(m, k - 1, g, n)`."""
    (m, j, h, p), (g, n) = x.shape, B.shape[2:]
    heads = x.reshape(m, j, g, h // g, p)
    shared = jnp.broadcast_to(jnp.concatenate([B, C], -1)[:, :, :, None], (m, j, g, h // g, 2 * n))
    return jnp.concatenate([heads, shared], -1).reshape(m, j, h, p + 2 * n)
