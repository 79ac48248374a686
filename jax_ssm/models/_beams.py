"""Beam search. No step moves a state: attention follows `beams`, and a recurrent layer is told which slot to read."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ssm._ops.sample.settings import NOT_FINITE
from jax_ssm.models._decoding import Weights, prefill, read_token
from jax_ssm.models._model import CausalLM
from jax_ssm.models._state import State, take_rows


class _Search(NamedTuple):
    """The live beams of `b` prompts, `w` each."""

    hidden: Array  # (b * w, width)
    state: State  # two slots for each beam, and the steps take turns to write them
    scores: Array  # (b, w), the sums of log-probabilities
    beams: Array | None  # (b, w, capacity), for attention
    half: Array  # which half of the slots was written last


class _Choices(NamedTuple):
    """Continuations, each (b, w), best first."""

    scores: Array
    parents: Array
    tokens: Array


def search(
    model: CausalLM, prompts: Sequence[np.ndarray], count: int, width: int, ends: Collection[int]
) -> list[list[int]]:
    """For each prompt, the finished beam with the best mean log-probability a token.

    A prompt whose search meets a logit that is not finite gets `[NOT_FINITE]`, and the others are then unfinished.
    """
    weights = Weights(model)
    carry = weights.run(_fan_out, None, *prefill(model, weights, prompts, count, width), width=width)
    is_end = jnp.asarray(np.isin(np.arange(model.vocabulary), list(ends)))
    rows = np.arange(len(prompts))[:, None]
    live = np.zeros((len(prompts), width, 0), int)
    best: list[list[int]] = [[] for _ in prompts]
    means = np.full(len(prompts), -np.inf)
    searching = np.ones(len(prompts), bool)
    for length in range(1, count + 1):
        choices, carry = weights.run(_step, carry, is_end)
        top, going, failed = jax.device_get(choices)
        if (failed := failed & searching).any():
            return [[NOT_FINITE] if fails else [] for fails in failed]
        for row, i in np.argwhere(searching[:, None] & (np.isin(top.tokens, list(ends)) | (length == count))):
            if top.scores[row, i] / length > means[row]:
                means[row] = top.scores[row, i] / length
                best[row] = [*live[row, top.parents[row, i]].tolist(), int(top.tokens[row, i])]
        live = np.concatenate([live[rows, going.parents], going.tokens[..., None]], axis=-1)
        searching &= going.scores[:, 0] / count > means  # sums only fall, so otherwise no live beam can still win
        if not searching.any():
            break
    return best


def _fan_out(model: CausalLM, _: None, hidden: Array, state: State, *, width: int) -> _Search:
    b = len(hidden)
    rows = jnp.repeat(jnp.arange(b), width)
    once, twice = partial(take_rows, rows=rows), partial(take_rows, rows=jnp.tile(rows, 2))
    layers = tuple(layer.map(by_slot=twice, by_page=once) for layer in state.layers)
    cells = max((x.shape[1] for x in jax.tree.leaves([layer.by_page for layer in layers])), default=None)
    scores = jnp.full((b, width), -jnp.inf).at[:, 0].set(0)  # the beams start alike, so only one counts
    beams = None if cells is None else jnp.zeros((b, width, cells), jnp.int32)
    return _Search(hidden[rows], State(layers, once(state.lengths)), scores, beams, jnp.int32(0))


def _step(model: CausalLM, carry: _Search, is_end: Array) -> tuple[tuple[_Choices, _Choices, Array], _Search]:
    """Returns the best continuations of all, and the best that do not end, which become the live beams.

    With them comes whether each prompt has a live beam with a logit that is not finite.
    """
    b, w = carry.scores.shape
    logits = model.head(carry.hidden).reshape(b, w, -1)
    alive = carry.scores[..., None] > -jnp.inf  # a beam is empty while there are fewer continuations than beams
    failed = (alive & ~jnp.isfinite(logits)).any(axis=(1, 2))
    totals = jnp.where(alive, carry.scores[..., None] + jax.nn.log_softmax(logits), -jnp.inf)

    def choose(totals: Array) -> _Choices:
        scores, flat = lax.top_k(totals.reshape(b, -1), w)
        return _Choices(scores, *jnp.divmod(flat, model.vocabulary))

    going = choose(jnp.where(is_end[None, None], -jnp.inf, totals))
    rows = jnp.arange(b * w).reshape(b, w)
    slots = (carry.half * b * w + rows[:, :1] + going.parents).ravel(), ((1 - carry.half) * b * w + rows).ravel()
    beams = carry.beams
    if beams is not None:
        cell = jnp.arange(beams.shape[2], dtype=jnp.int32)[None, None]
        newest = cell == carry.state.lengths.reshape(b, w, 1) % cell.size
        beams = jnp.where(newest, jnp.arange(w)[:, None], jnp.take_along_axis(beams, going.parents[..., None], axis=1))
    hidden, state = read_token(model, going.tokens.ravel(), carry.state, slots=slots, beams=beams)
    return (choose(totals), going, failed), _Search(hidden, state, going.scores, beams, 1 - carry.half)
