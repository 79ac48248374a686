"""Walks one device's rows in blocks, each with its logits over that device's part of the vocabulary.

A row's loss is `normalizer - picked`: the log-sum-exp of its logits, less its label's logit. Both are measured
from `top`, the row's highest logit, which derivatives hold still. Every result is this device's term of a sum over the
shards of the vocabulary.
"""

import math
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.precision import linear_precision
from jax_ssm._core.signature import FrozenPlan
from jax_ssm._ops.cross_entropy import softmax

# A block takes 6 bytes a logit in a 16-bit type. Each block also reads and writes the table's whole float32 gradient,
# and its product hides that only if it has many rows.
BLOCK_LOGITS = 2**28
ROW_MULTIPLE = 128  # the products' tiles

_FLOAT16_PEAK = 2.0**14  # the logits' gradient is scaled up to this, or float16 would lose the small probabilities

Block = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]  # (its rows' operands, sums) -> (its rows' results, sums)


def forward(*, table: Array, x: Array, labels: Array, scale: float, plan: FrozenPlan) -> Arrays:
    return _sweep(table, x, labels, {}, (), scale, plan)


def backward(*, table: Array, x: Array, labels: Array, scale: float, plan: FrozenPlan, **cotangents: Array) -> Arrays:
    zeros = jnp.zeros(labels.shape, at_least_float32(x.dtype))
    seeds = {name: cotangents.get(name, zeros) for name in ("d_normalizer", "d_picked")}
    results = _sweep(table, x, labels, seeds, ("x", "table"), scale, plan)
    return {"d_x": results["x_gradient"], "d_table": results["table_gradient"]}


def with_gradients(
    *, table: Array, x: Array, labels: Array, weights: Array, of: Collection[str], scale: float, plan: FrozenPlan
) -> Arrays:
    """`forward`, and the gradients of the weighted sum of the losses for the operands named in `of`."""
    return _sweep(table, x, labels, {"d_normalizer": weights, "d_picked": -weights}, of, scale, plan)


def _sweep(
    table: Array, x: Array, labels: Array, seeds: Arrays, of: Collection[str], scale: float, plan: FrozenPlan
) -> Arrays:
    axes, wide = dict(plan).get("v", ()), at_least_float32(x.dtype)
    shard = lax.axis_index(axes) if axes else 0
    unit = _unit(seeds, x.dtype)

    def product(subscripts: str, a: Array, b: Array) -> Array:
        return jnp.einsum(subscripts, a, b, precision=linear_precision(x.dtype), preferred_element_type=wide)

    def block(rows: Arrays, sums: Arrays) -> tuple[Arrays, Arrays]:
        logits, columns = product("rd,vd->rv", rows["x"], table) * scale, rows["columns"]
        totals = softmax.totals(logits, axes)
        results = {
            "top": jnp.where(shard == 0, totals.top, 0),
            "normalizer": jnp.where(shard == 0, jnp.log(totals.total), 0),
            "picked": softmax.pick(logits, columns, totals),
        }
        if of:
            d_logits = softmax.pull_back(logits, columns, totals, rows["d_normalizer"], rows["d_picked"])
            # Without the barrier, XLA may compute this again inside each product, from the wider logits.
            d_logits = lax.optimization_barrier(d_logits.astype(x.dtype))
        if "x" in of:
            results["x_gradient"] = product("rv,vd->rd", d_logits, table)
        if "table" in of:
            term = product("rv,rd->vd", d_logits, rows["x"])
            sums = {"table_gradient": sums["table_gradient"] + term if sums else term}
        return results, sums

    operands = {"x": x, "columns": labels - shard * len(table)} | {name: seed / unit for name, seed in seeds.items()}
    flat = {name: value.reshape(labels.size, *value.shape[labels.ndim :]) for name, value in operands.items()}
    by_row, sums = _in_blocks(block, flat, _block_rows(labels.size, len(table)))
    results = {name: y.reshape(labels.shape + y.shape[1:]) for name, y in by_row.items()} | sums
    return {name: y * (unit * scale) if name.endswith("_gradient") else y for name, y in results.items()}


def _unit(seeds: Arrays, dtype: jnp.dtype) -> Array | float:
    """What the logits' gradient is divided by while it has the dtype of `x`."""
    if not seeds or dtype != jnp.float16:
        return 1.0
    largest = lax.stop_gradient(jnp.abs(jnp.stack(list(seeds.values()))).max(initial=0))
    return jnp.where(largest > 0, largest, 1) / _FLOAT16_PEAK


def _block_rows(rows: int, vocabulary: int) -> int:
    """The rows of each block, if there are as few blocks as `BLOCK_LOGITS` allows and they are about equal."""
    most = max(1, BLOCK_LOGITS // vocabulary // ROW_MULTIPLE) * ROW_MULTIPLE
    blocks = max(1, math.ceil(rows / most))
    return max(1, math.ceil(rows / blocks / ROW_MULTIPLE)) * ROW_MULTIPLE


def _in_blocks(block: Block, operands: Arrays, size: int) -> tuple[Arrays, Arrays]:
    """The first block takes the rows that are left over and starts the sums, so nothing is padded or cleared."""
    rows = len(operands["x"])
    if rows <= size:
        return block(operands, {})
    block = jax.checkpoint(block, prevent_cse=False)  # or a higher derivative would keep every block's logits
    first = (rows - 1) % size + 1

    def step(carry: tuple[Arrays, Arrays], start: Array) -> tuple[tuple[Arrays, Arrays], None]:
        results, sums = block(
            {name: lax.dynamic_slice_in_dim(x, start, size) for name, x in operands.items()}, carry[1]
        )
        placed = {name: lax.dynamic_update_slice_in_dim(carry[0][name], y, start, 0) for name, y in results.items()}
        return (placed, sums), None

    results, sums = block({name: x[:first] for name, x in operands.items()}, {})
    results = {name: jnp.pad(y, [(0, rows - first)] + [(0, 0)] * (y.ndim - 1)) for name, y in results.items()}
    return lax.scan(step, (results, sums), jnp.arange(first, rows, size))[0]
