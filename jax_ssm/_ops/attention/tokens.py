"""Which row of the cache each new token belongs to, and which index it gets there."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """One number for each row of the cache."""

    past: Array  # the tokens that it held before the call, clipped so that `past + count` is an int32
    first: Array  # where its new tokens start among all the `b * t`
    count: Array  # its real new tokens


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tokens:
    row: Array  # (b, 1), or with offsets (1, t)
    index: Array  # (b, t)
    real: Array  # (b, t)


def rows_of(operands: Arrays, t: int) -> Rows:
    past = operands["past"].clip(0, jnp.iinfo(jnp.int32).max - t)
    if "offsets" in operands:
        offsets = operands["offsets"]
        return Rows(past, offsets[:-1], jnp.diff(offsets))
    count = operands["lengths"].clip(0, t) if "lengths" in operands else jnp.full_like(past, t)
    return Rows(past, t * places(len(past)), count)


def tokens_of(rows: Rows, b: int, t: int, *, packed: bool) -> Tokens:
    row = run_at(rows.first + rows.count, places(t))[None] if packed else places(b)[:, None]
    within = places(b * t).reshape(b, t) - rows.first[row]
    return Tokens(row, rows.past[row] + within, (within >= 0) & (within < rows.count[row]))


def clip_offsets(offsets: Array, t: int) -> Array:
    """Makes `offsets` non-decreasing and at most `t`, which is what the implementations take."""
    return lax.cummax(offsets.clip(0, t))


def run_at(ends: Array, place: Array) -> Array:
    """Which of the consecutive runs that stop at `ends` holds `place`. Past the last run, it is that one."""
    return jnp.searchsorted(ends[:-1], place, side="right", method="compare_all").astype(jnp.int32)


def places(count: int) -> Array:
    return jnp.arange(count, dtype=jnp.int32)


def capacity(operands: Arrays) -> int:
    return operands["keys"].shape[1] * (operands["table"].shape[1] if "table" in operands else 1)
