"""The work of one shard under `time_axis_name`. Compare it with the `ssd` row of the same shape.

Each row of the batch stands for one shard of a long sequence. `vmap` names the axis and folds the shards back into a
batch, so every kernel runs at the plain call's shape, and the prefix scan runs all its rounds. Only the transfers are
missing. On a mesh of one device XLA would drop the passes whose results no other shard needs.
"""

from typing import Any

import jax
from jax import Array

import jax_ssm
from benchmarks import ssd
from benchmarks.harness import Row, case_name, implementations, with_training


def shards(x: Array, dt: Array, B: Array, C: Array, **others: Any) -> Array:
    def shard(*tokens: Array) -> Array:
        x, dt, B, C = (operand[None] for operand in tokens)
        return jax_ssm.ssd(x, dt, B=B, C=C, **others, dt_softplus=True, time_axis_name="time")[0][0]

    return jax.vmap(shard, axis_name="time")(x, dt, B, C)


def rows() -> list[Row]:
    b, t, h, p, _, n = shape = ssd.MAMBA2_2_7B
    calls, operations = implementations(shards, "cuda"), 4 * b * t * h * p * n
    return with_training(Row(case_name("context", shape), lambda: ssd.operands(*shape), calls, operations))
