"""Causal attention over whole sequences, beside cuDNN where JAX's public API serves. Shapes are (b, t, h, g, p)."""

import dataclasses
from typing import Any

import jax
import numpy as np

import jax_ssm
from benchmarks.harness import Row, case_name, implementations, normal, packed_segment_ids, with_training

Shape = tuple[int, int, int, int, int]

SHAPES: list[Shape] = [
    (4, 4096, 32, 8, 128),
    (4, 4095, 32, 8, 128),
    (1, 32768, 32, 8, 128),
    (4, 4096, 32, 8, 64),
    (4, 4096, 16, 4, 256),
]
MEAN_DOCUMENT = 700  # tokens


def sequence_rows(shape: Shape, *, packed: bool) -> list[Row]:
    b, t, h, g, p = shape
    # A length that is no multiple of 128 gets the start of the next such length's documents, so that the two compare.
    ids = np.asarray(packed_segment_ids(b, t + -t % 128, MEAN_DOCUMENT))[:, :t] if packed else np.zeros((b, t), int)
    lengths = np.concatenate([np.bincount(row) for row in ids])
    pairs = int((lengths * (lengths + 1) // 2).sum())  # of a query's token and a key that it sees

    def inputs() -> dict[str, Any]:
        operands = {"q": normal(b, t, h, p), "k": normal(b, t, g, p), "v": normal(b, t, g, p)}
        return operands | ({"segment_ids": jax.numpy.asarray(ids)} if packed else {})

    calls = implementations(jax_ssm.attention, "cuda")
    if not packed:
        calls["cudnn"] = lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    name = case_name("training_attention", shape, *["packed"] * packed)
    forward, training = with_training(Row(name, inputs, calls, operations=4 * pairs * h * p))
    if t % 2:  # cuDNN refuses to train on it
        training = dataclasses.replace(training, calls={"cuda": training.calls["cuda"]})
    return [forward, training]


def rows() -> list[Row]:
    return [row for packed in (False, True) for shape in SHAPES for row in sequence_rows(shape, packed=packed)]
