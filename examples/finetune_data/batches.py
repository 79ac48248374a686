"""Packs documents into endless batches."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Document(NamedTuple):
    tokens: list[int]
    counted: list[bool]  # whether the loss is on each token
    where: str


class Batch(NamedTuple):
    """Arguments of `model.loss`, each `(batch, length)`."""

    tokens: np.ndarray
    segment_ids: np.ndarray
    weights: np.ndarray | None = None


def windows(texts: Sequence[Sequence[int]], batch: int, length: int) -> Iterator[Batch]:
    """Each row starts anywhere in the joined texts, so there is no padding."""
    tokens = np.concatenate(texts).astype(np.int32)
    ids = np.repeat(np.arange(len(texts), dtype=np.int32), [len(text) for text in texts])
    rng = np.random.default_rng(0)
    while True:
        laps, at = np.divmod(rng.integers(len(tokens), size=(batch, 1)) + np.arange(length), len(tokens))
        yield Batch(tokens[at], (ids[at] + laps * len(texts)).astype(np.int32))


def whole_documents(documents: Sequence[Document], batch: int, length: int) -> Iterator[Batch]:
    """No answer is parted from its prompt. Each epoch has a new order, and a document ends at `length` tokens."""
    rng = np.random.default_rng(0)
    shuffled = (documents[i] for _ in itertools.count() for i in rng.permutation(len(documents)))
    document = next(shuffled)
    while True:
        tokens, ids = np.zeros((batch, length), np.int32), np.full((batch, length), -1, np.int32)
        weights, used = np.zeros((batch, length), np.float32), np.zeros(batch, int)
        while used.min() + (size := min(len(document.tokens), length)) <= length:
            row = used.argmin()
            cells = row, slice(used[row], used[row] + size)
            tokens[cells], weights[cells], ids[cells] = document.tokens[:size], document.counted[:size], used[row]
            used[row] += size
            document = next(shuffled)
        yield Batch(tokens, ids, weights)
