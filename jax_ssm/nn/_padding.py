"""Keeps padding out of a layer's projections. The ops skip it, but a product with NaN would reach the weights."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ssm._core.checks import Arguments
from jax_ssm._core.sequences.options import Sequences, check_sequences


def real_tokens(
    check: Arguments,
    *,
    lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    time_axis_name: str | None = None,
) -> Array | None:
    """Checks the options against `b` and `t` in `check`. Returns the `(b, t)` mask of real tokens, or None for all."""
    layout = check_sequences(
        check,
        "",
        state=None,
        reset=None,
        lengths=lengths,
        segment_ids=segment_ids,
        offsets=offsets,
        slots=None,
        reverse=False,
    )
    return mask_of(layout, check.sizes["t"], time_axis_name)


def mask_of(sequences: Sequences, t: int, time_axis_name: str | None = None) -> Array | None:
    """The same for options that have been checked."""
    token = jnp.arange(t) + (0 if time_axis_name is None else lax.axis_index(time_axis_name) * t)
    if sequences.segment_ids is not None:
        return sequences.segment_ids >= 0
    if sequences.lengths is not None:
        return token < sequences.lengths[:, None]
    if sequences.offsets is not None:
        return ((token >= sequences.offsets[0]) & (token < sequences.offsets.max()))[None]
    return None


def zero_padding(x: Array, real: Array | None) -> Array:
    """`x`, `(b, t, features)`, with zeros at padding."""
    return x if real is None else jnp.where(real[..., None], x, 0)
