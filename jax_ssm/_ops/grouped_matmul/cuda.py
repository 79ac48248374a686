"""The operands and scratch of the kernels in `ffi/grouped_matmul`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._core.signature import FrozenPlan
from jax_ssm._ops.grouped_matmul.groups import own_sizes

_FEWEST_TILE_ROWS = 64


def forward(wanted: Types, *, x: Array, weights: Array, group_sizes: Array, plan: FrozenPlan) -> Arrays:
    sizes = own_sizes(group_sizes, len(x), plan)
    return {"y": _call("product", {"x": x, "weights": weights}, sizes, wanted["y"], transposed=False)}


def backward(wanted: Types, *, x: Array, weights: Array, group_sizes: Array, d_y: Array, plan: FrozenPlan) -> Arrays:
    sizes, found = own_sizes(group_sizes, len(x), plan), Arrays()
    if "d_x" in wanted:
        found["d_x"] = _call("product", {"x": d_y, "weights": weights}, sizes, wanted["d_x"], transposed=True)
    if "d_weights" in wanted:
        found["d_weights"] = _call("weights_gradient", {"x": x, "d_y": d_y}, sizes, wanted["d_weights"])
    return found


def _call(handler: str, operands: Arrays, sizes: Array, result: jax.ShapeDtypeStruct, **attributes: Any) -> Array:
    # One entry for the queue's counters, and one for each tile. The rows past the last group count as a group.
    queue = jax.ShapeDtypeStruct((1 + len(operands["x"]) // _FEWEST_TILE_ROWS + len(sizes) + 1, 4), jnp.int32)
    results = {"out": result, "queue": queue}
    return call_handler(f"grouped_matmul_{handler}", operands | {"group_sizes": sizes}, results, **attributes)["out"]
