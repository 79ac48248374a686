"""Pairs each real token with the next one of its segment, which may lie past padding or on another shard."""

import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays, Op
from jax_ssm._core.primitive import run
from jax_ssm._ops.flash_attention.ranges import gather_tokens, own_tokens
from jax_ssm.nn._batch import Batch


def from_successor(values: Array, batch: Batch, fill: int) -> Array:
    """For each token, the entry of `values`, `(b, t)`, at its successor. Padding and last tokens get `fill`."""
    return _fetch(values, batch, fill, ahead=True)


def from_predecessor(values: Array, batch: Batch, fill: int) -> Array:
    """The same from the token before."""
    return _fetch(values, batch, fill, ahead=False)


def _fetch(values: Array, batch: Batch, fill: int, *, ahead: bool) -> Array:
    ids, axis = batch.segment_ids, batch.time_axis_name
    if ids is None:
        real = batch.real_tokens(values.shape[1])
        ids = jnp.zeros(values.shape, jnp.int32) if real is None else real.astype(jnp.int32) - 1
    # As an op, this sees whole rows on each device. JAX neither scans nor indexes along an axis of an Explicit mesh.
    operands = {"values": (gather_tokens(values, axis), "bc"), "ids": (gather_tokens(ids, axis), "bc")}
    results, attributes = {"fetched": (values.dtype, "bc")}, {"fill": fill, "ahead": ahead}
    fetched = run(_NEIGHBOURS, operands, results, split="b", implementation="xla", attributes=attributes)["fetched"]
    return own_tokens(fetched, axis)


def _neighbours(*, values: Array, ids: Array, fill: int, ahead: bool) -> Arrays:
    if ahead:
        return {
            "fetched": _neighbours(values=values[:, ::-1], ids=ids[:, ::-1], fill=fill, ahead=False)["fetched"][:, ::-1]
        }
    places = jnp.where(ids >= 0, lax.broadcasted_iota(jnp.int32, ids.shape, 1), -1)
    before = lax.cummax(jnp.pad(places, [(0, 0), (1, 0)], constant_values=-1), axis=1)[:, :-1]
    found, its_id = (jnp.take_along_axis(x, jnp.maximum(before, 0), axis=1) for x in (values, ids))
    return {"fetched": jnp.where((before >= 0) & (its_id == ids), found, fill)}


_NEIGHBOURS = Op("neighbours", _neighbours, _neighbours)
