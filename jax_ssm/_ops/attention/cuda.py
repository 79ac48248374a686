"""The operands and scratch of the kernels in `ffi/attention`."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._ops.attention.settings import Settings
from jax_ssm._ops.attention.tokens import rows_of

_MAX_HEAD_SIZE = 256
_MAX_BLOCKS = 512  # the most blocks among which a call's keys are split, on any card
_BLOCK_QUERIES = 64  # the most queries that one such block serves
_FEW_QUERIES = 64  # up to this many queries a group, forward.cc never picks Hopper's prefill
_DECODE_QUERIES = 16  # the most queries a group that the decoding kernel takes
_DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))  # in the order of DType in dtype.h


def obstacle(sizes: Mapping[str, int], settings: Settings) -> str | None:
    if np.dtype(np.float64) in filter(None, (settings.q_dtype, settings.k_dtype, settings.v_dtype)):
        return "an input is float64"
    if sizes["p"] > _MAX_HEAD_SIZE or sizes["p"] % 8:
        return f"p is {sizes['p']}, and the kernels take multiples of 8 up to {_MAX_HEAD_SIZE}"
    return None


def forward(wanted: Types, *, settings: Settings, **operands: Array) -> Arrays:
    """Appends if there is a `k`, and attends if `out` or `weights` is wanted."""
    results = {name: y for name, y in wanted.items() if name != "past"}
    if "k" in operands:
        results |= {name: ShapeDtypeStruct(operands[name].shape, operands[name].dtype) for name in ("keys", "values")}
    if "out" in wanted or "weights" in wanted:
        results = _scratch(operands, settings) | results
    dtypes = {name: getattr(settings, name) for name in ("q_dtype", "k_dtype", "v_dtype")}
    found = call_handler(
        "attention_forward",
        operands,
        results,
        in_place=("keys", "values"),
        ring=settings.ring,
        interleaved=settings.interleaved,
        rope_scale=settings.rope_scale,
        scale=settings.scale,
        window=settings.window or 0,
        softcap=settings.softcap or 0.0,
        beam_width=settings.beam_width,
        short_tokens=_short_tokens(operands, settings) if "q" in operands else 0,
        **{name: 0 if dtype is None else _DTYPES.index(dtype) for name, dtype in dtypes.items()},
    )
    # XLA counts the tokens, because every block reads the old count, and because a model's layers share the new one.
    if "past" in wanted:
        rows = rows_of(operands, operands["k"].shape[1])
        found["past"] = rows.past + rows.count
    return found


def _groups(operands: Arrays) -> int:
    return 1 if "own_group" in operands else operands["keys"].shape[2]


def _short_tokens(operands: Arrays, settings: Settings) -> int:
    """The most new tokens of a row whose keys may be split. With offsets, longer requests take a pass of their own."""
    _, t, h, _ = operands["q"].shape
    if "offsets" not in operands:
        return t
    return 1 if settings.ring else min(t, max(1, _DECODE_QUERIES * _groups(operands) // h))


def _scratch(operands: Arrays, settings: Settings) -> dict[str, ShapeDtypeStruct]:
    """The buffers that the kernels write even if no result needs them. `ffi/attention/params.h` describes each."""
    (_, t, h, p), groups, short = operands["q"].shape, _groups(operands), _short_tokens(operands, settings)
    scratch = {"out": ShapeDtypeStruct(operands["q"].shape, settings.q_dtype)}
    splits = _MAX_BLOCKS // (groups * -(-short * h // groups // _BLOCK_QUERIES))
    if splits > 1:
        scratch["partial_sums"] = ShapeDtypeStruct((splits, 2, short * h, p), jnp.float32)
        scratch["partial_totals"] = ShapeDtypeStruct((splits, 2, short * h, 2), jnp.float32)
        scratch["split_rows"] = ShapeDtypeStruct((splits, 2), jnp.int32)
    if t > short:
        scratch["tile_ends"] = ShapeDtypeStruct(operands["past"].shape, jnp.int32)
    if t > short or t * h // groups > _FEW_QUERIES:
        scratch["job_counter"] = ShapeDtypeStruct((), jnp.int32)
    if settings.ring and "k" in operands and t > 1:
        scratch["fresh_keys"] = scratch["fresh_values"] = ShapeDtypeStruct(operands["k"].shape, operands["keys"].dtype)
    return scratch
