"""Sampling one row in float64, by sorting, as the docstring of `Sampling` describes it."""

import numpy as np
from jax.extend.random import threefry_2x32

from jax_ssm._ops.sample.xla import GROUPS


def ranked(logits):
    """The ids from the likeliest down, with a tie to the lower id."""
    return np.argsort(-logits, kind="stable")


def log_probabilities(logits):
    shifted = np.float64(logits) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def probabilities(logits, sampling, prompt=(), answer=()):
    x, seen = np.array(logits, np.float64), list({*prompt, *answer})
    x[seen] *= np.where(x[seen] < 0, sampling.repetition_penalty, 1 / sampling.repetition_penalty)
    for token in set(answer):
        x[token] -= sampling.presence_penalty + sampling.frequency_penalty * list(answer).count(token)
    ids = ranked(x)[: sampling.top_k if sampling.temperature else 1]
    weights = np.exp((x[ids] - x.max()) / (sampling.temperature or 1))
    kept = (np.cumsum(weights) - weights < (sampling.top_p or 1) * weights.sum()) & (weights >= (sampling.min_p or 0))
    return np.bincount(ids[kept], weights[kept], len(x)) / weights[kept].sum()


def draw(chances, key, position):
    """The token that the two races give with JAX's Threefry."""
    runners = np.arange(GROUPS + -(-len(chances) // GROUPS), dtype=np.uint32)
    bits = np.asarray(threefry_2x32(key, np.stack([np.full_like(runners, position), runners])))[0]
    times = -np.log1p(-(bits + 0.5) / 2**32)
    group = np.argmax(np.bincount(np.arange(len(chances)) % GROUPS, chances, GROUPS) / times[:GROUPS])
    members = chances[group::GROUPS]
    return group + GROUPS * np.argmax(members / times[GROUPS:][: len(members)])
