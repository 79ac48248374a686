"""A plan as one array of integers, so that a step takes one transfer to the device."""

import math
from typing import Any, NamedTuple

import numpy as np

from jax_ssm._ops.sample.settings import WORDS
from jax_ssm.serving._scheduler import Plan, Row
from jax_ssm.serving._sizes import Shape, pages_for

ON_DEVICE = -1  # stands for a request's newest token, which the host has not seen yet


class Inputs(NamedTuple):
    """Views of that array, on the host or on the device. The fields that are not listed are those of `Row`.

    Attributes:
      seat: -1 for an idle row.
      tokens: Those of the decoding requests, and right after them those of the prompts.
      settings: `(rows, WORDS)`, for the sampler.
      new_pages: `(n, 3)`, as in `Plan`, and then -1.
    """

    seat: Any
    past: Any
    length: Any
    samples: Any
    read: Any
    write: Any
    keep: Any
    tokens: Any
    settings: Any
    new_pages: Any


def unpack(shape: Shape, packed: Any) -> Inputs:
    parts, start = [], 0
    for each in _shapes(shape):
        parts.append(packed[start : (start := start + math.prod(each))].reshape(each))
    return Inputs(*parts[0], *parts[1:])


def idle(shape: Shape) -> np.ndarray:
    """The inputs of a call that changes nothing."""
    packed = np.zeros(sum(math.prod(each) for each in _shapes(shape)), np.int32)
    inputs = unpack(shape, packed)
    for part in inputs.seat, inputs.read, inputs.write, inputs.new_pages:
        part[:] = -1
    return packed


def pack(plan: Plan) -> np.ndarray:
    packed = idle(plan.shape)
    inputs = unpack(plan.shape, packed)
    _put_rows(inputs, 0, plan.decoding)
    _put_rows(inputs, plan.shape.decoding, plan.prompts)
    end = len(plan.decoding)
    inputs.tokens[:end] = [
        request.tokens[past] if past < len(request.tokens) else ON_DEVICE for request, past, *_ in plan.decoding
    ]
    for request, past, length, *_ in plan.prompts:
        inputs.tokens[end : (end := end + length)] = request.tokens[past : past + length]
    if plan.new_pages:
        inputs.new_pages[: len(plan.new_pages)] = plan.new_pages
    return packed


def _shapes(shape: Shape) -> list[tuple[int, ...]]:
    most_pages = shape.rows + (pages_for(shape.tokens) if shape.prompts else 0)
    return [(len(Row._fields), shape.rows), (shape.tokens,), (shape.rows, WORDS), (most_pages, 3)]


def _put_rows(inputs: Inputs, first: int, rows: list[Row]) -> None:
    if not rows:
        return
    requests, *columns = zip(*rows, strict=True)
    own = slice(first, first + len(rows))
    for part, column in zip(inputs, [[request.seat for request in requests], *columns], strict=False):
        part[own] = column
    inputs.settings[own] = np.array([request.settings for request in requests]) * inputs.samples[own, None]
