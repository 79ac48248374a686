"""The two passes over a block of logits. They are all of the loss that is not a matrix product."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Axes = tuple[str, ...]  # of the mesh, that split the vocabulary


class Totals(NamedTuple):
    """The softmax of each row is `exp(logit - top) / total`."""

    top: Array
    total: Array


def totals(logits: Array, axes: Axes) -> Totals:
    """Of whole rows, from this shard's columns."""
    top, total = _one_pass(logits)
    if not axes:
        return Totals(top, total)
    highest = lax.pmax(lax.stop_gradient(top), axes)
    return Totals(highest, lax.psum(total * jnp.exp(top - highest), axes))


def pick(logits: Array, columns: Array, rows: Totals) -> Array:
    """Each row's logit in its column, less the row's `top`, or 0 if there is no such column."""
    found = jnp.take_along_axis(logits, columns[:, None].clip(0, logits.shape[1] - 1), axis=1, mode="promise_in_bounds")
    return jnp.where((columns >= 0) & (columns < logits.shape[1]), found[:, 0] - rows.top, 0)


def pull_back(logits: Array, columns: Array, rows: Totals, d_normalizer: Array, d_picked: Array) -> Array:
    """The gradient of the logits, from those of each row's log-sum-exp and of its picked logit."""
    spread = jnp.exp(logits - rows.top[:, None]) * (d_normalizer / rows.total)[:, None]
    is_picked = lax.broadcasted_iota(jnp.int32, logits.shape, 1) == columns[:, None]
    return jnp.where(is_picked, spread + d_picked[:, None], spread)


@jax.custom_jvp
def _one_pass(logits: Array) -> tuple[Array, Array]:
    """The maximum and the sum in one reduction (Milakov and Gimelshein, 2018), so that the logits are read once."""
    lowest, zero = jnp.finfo(logits.dtype).min, np.zeros((), logits.dtype)
    return lax.reduce((jnp.maximum(logits, lowest), jnp.ones_like(logits)), (lowest, zero), _merge, [1])


@_one_pass.defjvp
def _one_pass_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Holds the maximum still. It cancels in all that is made from the two."""
    top, total = _one_pass(*primals)
    d_total = (jnp.exp(primals[0] - top[:, None]) * tangents[0]).sum(axis=1)
    return (top, total), (jnp.zeros_like(top), d_total)


def _merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    higher_first = partial(lax.select, a[0] > b[0])
    fade = lax.exp(-lax.abs(a[0] - b[0]))
    return lax.max(a[0], b[0]), higher_first(a[1], b[1]) + fade * higher_first(b[1], a[1])
