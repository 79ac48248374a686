"""The operands and scratch of the kernels in `ffi/gated_norm`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.buffers import buffer_like
from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.dtypes import widest
from jax_ssm._core.extension import call_handler

MAX_WIDTH = 16384
_ENOUGH_BLOCKS = 256


def obstacle(width: int) -> str | None:
    return f"a group has {width} features, past the kernels' limit of {MAX_WIDTH}" if width > MAX_WIDTH else None


def forward(wanted: Types, *, x: Array, z: Array, scale: Array, **attributes: Any) -> Arrays:
    rows = _as_rows(x=x, z=z)
    like_x = buffer_like(rows["x"])
    parts = count_parts(like_x.shape, most_rows=4)
    return call_handler("gated_norm_forward", rows | {"scale": scale}, {"y": like_x}, parts=parts, **attributes)


def backward(wanted: Types, *, x: Array, z: Array, scale: Array, d_y: Array, **attributes: Any) -> Arrays:
    rows = _as_rows(x=x, z=z, d_y=d_y)
    like_x = buffer_like(rows["x"])
    partial_sums = jax.ShapeDtypeStruct(
        (x.shape[0], count_parts(like_x.shape, most_rows=32 if scale.shape[1] <= 2048 else 128), *scale.shape),
        jnp.float32,
    )
    types = {"d_x": like_x, "d_z": like_x, "d_scale": partial_sums, "y": like_x if "y" in wanted else None}
    results = call_handler("gated_norm_backward", rows | {"scale": scale}, types, **attributes)
    return results | {"d_scale": results["d_scale"].sum(axis=1)}


def with_gradients(wanted: Types, *, seed: Array, **arguments: Any) -> Arrays:
    results = backward(wanted, d_y=seed, **arguments)
    return results | {f"{name}_gradient": results[f"d_{name}"] for name in ("x", "z", "scale")}


def _as_rows(**arrays: Array) -> Arrays:
    """Each as (b, rows, groups, features), in one dtype."""
    dtype = widest(*arrays.values())
    return {name: x.astype(dtype).reshape(x.shape[0], -1, *x.shape[-2:]) for name, x in arrays.items()}


def count_parts(shape: tuple[int, ...], most_rows: int) -> int:
    """How many thread groups share the rows of one `b` and group. Each takes `most_rows` if that fills the card."""
    b, rows, groups, _ = shape
    return min(max(-(-_ENOUGH_BLOCKS // (b * groups)), -(-rows // most_rows)), rows)
