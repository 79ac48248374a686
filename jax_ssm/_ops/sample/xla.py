"""Sampling in `jax.numpy`. A stage that no row asks for is skipped. docs/kernels/sample.md has the method."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from jax_ssm._core.call import Arrays
from jax_ssm._ops.sample.settings import MAX_LOGPROBS, NOT_FINITE, unpack

GROUPS = 1024  # token i is in group i % GROUPS. It decides which token a seed gives, so the kernel has the same.
_LARGEST = np.finfo(np.float32).max


def sample(
    *,
    logits: Array,
    settings: Array,
    positions: Array | None = None,
    counts: Array | None = None,
    slots: Array | None = None,
    given: Array | None = None,
) -> Arrays:
    fields = unpack(settings)
    if given is None:
        assert positions is not None
        penalized = logits if counts is None or slots is None else _penalize(logits, fields, counts, slots)
        tokens = _choose(penalized, fields, positions)
    else:
        tokens = jnp.where((given >= 0) & (given < logits.shape[1]), given, NOT_FINITE)
    tokens = jnp.where(jnp.isfinite(logits).all(axis=1), tokens, NOT_FINITE).astype(jnp.int32)
    return {"tokens": tokens} | _report(logits, tokens, jnp.where(tokens[:, None] < 0, 0, fields["logprobs"]))


def _if_any(rows: Array, compute: Callable[[], Array], otherwise: Any) -> Array:
    """`compute()` in the marked rows."""
    return lax.cond(rows.any(), lambda: jnp.where(rows, compute(), otherwise), lambda: otherwise)


def _penalize(logits: Array, fields: Arrays, counts: Array, slots: Array) -> Array:
    repetition, presence, frequency = (fields[f"{name}_penalty"] for name in ("repetition", "presence", "frequency"))

    def penalized() -> Array:
        seen = counts.at[slots].get(mode="clip")
        scaled = jnp.where(logits < 0, logits * repetition, logits / repetition)
        new = (seen >> 1).astype(logits.dtype)
        penalty = frequency * new + presence * new.clip(0, 1)
        lowered = jnp.where((seen != 0) & (repetition != 0), scaled, logits) - penalty
        return lowered.clip(-_LARGEST, _LARGEST)

    has_slot = (slots >= 0) & (slots < len(counts))
    return _if_any(has_slot[:, None] & ((repetition != 0) | (presence != 0) | (frequency != 0)), penalized, logits)


def _choose(logits: Array, fields: Arrays, positions: Array) -> Array:
    samples = fields["temperature"] > 0

    def drawn() -> Array:
        weights = jnp.exp((logits - logits.max(axis=1, keepdims=True)) / fields["temperature"])
        top_k, top_p = fields["top_k"], fields["top_p"]
        ones, everything = jnp.ones_like(logits, jnp.int32), jnp.ones_like(logits, bool)
        weights = jnp.where(_if_any(samples & (top_k > 0), lambda: _head(logits, ones, top_k), everything), weights, 0)
        share = top_p * weights.sum(axis=1, keepdims=True)
        kept = _if_any(samples & (top_p > 0), lambda: _head(logits, weights, share), everything)
        return _draw(jnp.where(kept & (weights >= fields["min_p"]), weights, 0), fields, positions)

    return _if_any(samples[:, 0], drawn, lax.argmax(logits, 1, jnp.int32))


def _head(logits: Array, weights: Array, target: Array) -> Array:
    """Marks the fewest of the highest logits whose weights reach `target`. A tie goes to the lower id.

    Tokens are ranked by their own logits, which an extreme temperature would round together. The lowest logit that is
    kept is found one bit at a time.
    """
    bits = lax.bitcast_convert_type(jnp.where(logits == 0, 0, logits), jnp.uint32)
    keys = jnp.where(logits < 0, ~bits, bits | np.uint32(2**31))  # in the order of the logits

    def total(marked: Array) -> Array:
        return jnp.where(marked, weights, 0).sum(axis=1, keepdims=True)

    def refine(cut: Array, bit: Any) -> tuple[Array, None]:
        return jnp.where(total(keys >= cut | bit) >= target, cut | bit, cut), None

    cut, _ = lax.scan(refine, jnp.zeros_like(target, jnp.uint32), 2 ** np.arange(32, dtype=np.uint32)[::-1])
    tied = keys == cut
    earlier = (jnp.cumsum(tied, axis=1, dtype=jnp.int32) - 1).astype(weights.dtype)
    return (keys > cut) | (tied & (total(keys > cut) + earlier * weights < target))


def _draw(weights: Array, fields: Arrays, positions: Array) -> Array:
    """A group in proportion to its weight, and then one of its tokens. Each is the winner of an exponential race."""
    rows, vocabulary = weights.shape
    members = -(-vocabulary // GROUPS)
    table = jnp.pad(weights, ((0, 0), (0, members * GROUPS - vocabulary))).reshape(rows, members, GROUPS)
    counters = positions.astype(jnp.uint32)[:, None], jnp.arange(GROUPS + members, dtype=jnp.uint32)[None]
    bits, _ = threefry2x32_p.bind(*jnp.broadcast_arrays(fields["key_high"], fields["key_low"], *counters))
    times = -jnp.log1p(-jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24))
    group = lax.argmax(table.sum(axis=1) / times[:, :GROUPS], 1, jnp.int32)
    own = jnp.take_along_axis(table, group[:, None, None], axis=2)[:, :, 0]
    return lax.argmax(own / times[:, GROUPS:], 1, jnp.int32) * GROUPS + group


def _report(logits: Array, tokens: Array, wanted: Array) -> Arrays:
    """The first `wanted` of each row's log-probabilities: its token's, and then those of the likeliest."""
    rows, vocabulary = logits.shape
    most = min(MAX_LOGPROBS, vocabulary)

    def likeliest() -> Array:
        ids = lax.top_k(jnp.where(logits == 0, 0, logits), most)[1]
        return jnp.pad(ids, ((0, 0), (0, MAX_LOGPROBS - most)), constant_values=-1)

    def logprobs() -> Array:
        shifted = logits - logits.max(axis=1, keepdims=True)
        return jnp.take_along_axis(shifted, ids, axis=1) - jnp.log(jnp.exp(shifted).sum(axis=1, keepdims=True))

    listed = jnp.arange(1 + MAX_LOGPROBS)[None] < wanted
    top_tokens = _if_any(listed[:, 1:], likeliest, jnp.full((rows, MAX_LOGPROBS), -1, jnp.int32))
    ids = jnp.concatenate([tokens[:, None], top_tokens], axis=1)
    found = _if_any(listed & (ids >= 0), logprobs, jnp.zeros(ids.shape, logits.dtype))
    return {"logprobs": found[:, 0], "top_tokens": top_tokens, "top_logprobs": found[:, 1:]}
