"""Greedy decoding and sampling, one token after another."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ssm.models._decoding import NOT_FINITE, Weights, prefill, read_token
from jax_ssm.models._model import CausalLM
from jax_ssm.models._state import State


class Sampler(NamedTuple):
    """Traced, so new values need no new program."""

    key: Array
    temperature: Array
    top_p: Array | None


Carry = tuple[Array, State, Sampler | None]  # the first is the last hidden features


def stream(
    model: CausalLM, prompts: Sequence[np.ndarray], count: int, sampler: Sampler | None, top_k: int | None
) -> Iterator[list[int]]:
    """Yields each row's next token, `count` times. Without a sampler it takes the likeliest."""
    weights, steps = Weights(model), steps_per_call()
    starts = range(0, count, steps)
    carry = (*prefill(model, weights, prompts, starts[-1] + steps), sampler)
    queued = []
    for _ in starts:
        tokens, carry = weights.run(decode, carry, steps=steps, top_k=top_k)
        queued.append(tokens)
        if len(queued) > 1:  # the device works on the next tokens while the host waits for these
            yield from queued.pop(0).tolist()
    yield from queued.pop().tolist()[: count - starts[-1]]


def steps_per_call() -> int:
    """On a GPU the host takes longer over a call's hundreds of arrays than the card takes over a token."""
    return 8 if jax.default_backend() == "gpu" else 1


def decode(model: CausalLM, carry: Carry, *, steps: int, top_k: int | None = None) -> tuple[Array, Carry]:
    """The next tokens, as (steps, rows). A row whose logits are not all finite gets `NOT_FINITE`."""
    carry, tokens = lax.scan(lambda carry, _: _step(model, carry, top_k), carry, length=steps)
    return tokens, carry


def _step(model: CausalLM, carry: Carry, top_k: int | None) -> tuple[Carry, Array]:
    """Picks a token from the last hidden features, and reads it."""
    hidden, state, sampler = carry
    logits = model.head(hidden)
    highest, tokens = _likeliest(logits)
    if sampler is not None:
        key, later = jax.random.split(sampler.key)
        temperature = sampler.temperature.astype(logits.dtype)
        tempered = (logits - highest[:, None]) / temperature  # at most 0, so no temperature overflows the likeliest
        if top_k is not None or sampler.top_p is not None:
            tempered = jnp.where(_candidates(logits, temperature, top_k, sampler.top_p), tempered, -jnp.inf)
        tokens = jnp.where(tokens == NOT_FINITE, tokens, jax.random.categorical(key, tempered).astype(tokens.dtype))
        sampler = sampler._replace(key=later)
    return (*read_token(model, tokens, state), sampler), tokens


def _likeliest(logits: Array) -> tuple[Array, Array]:
    """Each row's highest logit, and the lowest id that has it or else `NOT_FINITE`.

    It is the one reduction of an argmax, in which a logit that is not finite beats all others. So the check costs
    neither a kernel nor a transfer.
    """

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(first, a[0], b[0]), lax.select(first, a[1], b[1])

    finite, ids = jnp.isfinite(logits), jnp.arange(logits.shape[1], dtype=jnp.int32)[None]
    pairs = jnp.where(finite, logits, jnp.inf), jnp.where(finite, ids, NOT_FINITE)
    return lax.reduce(pairs, (np.array(-np.inf, logits.dtype), np.int32(0)), better, (1,))


def _candidates(logits: Array, temperature: Array, top_k: int | None, top_p: Array | None) -> Array:
    """Marks the `top_k` likeliest tokens, and of those the fewest that hold `top_p` of their probability.

    Tokens are ranked by their own logits, which an extreme temperature would round together. Ties go to the lower id.
    """
    best = jnp.sort(logits, descending=True) if top_k is None else lax.top_k(logits, min(top_k, logits.shape[1]))[0]
    kept = jnp.ones_like(best, bool)
    if top_p is not None:
        shares = jnp.cumsum(jax.nn.softmax((best - best[:, :1]) / temperature), axis=1)
        kept = jnp.arange(best.shape[1])[None] <= (shares < top_p.astype(shares.dtype)).sum(axis=1, keepdims=True)
    cut = jnp.where(kept, best, jnp.inf).min(axis=1, keepdims=True)
    places = (kept & (best == cut)).sum(axis=1, keepdims=True, dtype=jnp.int32)
    tied = logits == cut
    return (logits > cut) | (tied & (jnp.cumsum(tied, axis=1, dtype=jnp.int32) <= places))
