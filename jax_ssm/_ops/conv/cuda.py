"""The operands and scratch of the kernels in `ffi/conv`."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._core.sequences.cuda import kernel_operands

_MAX_WIDTH = 8


def obstacle(k: int) -> str | None:
    return f"k is {k}, past the kernels' limit of {_MAX_WIDTH}" if k > _MAX_WIDTH else None


def forward(wanted: Types, *, silu: bool, start: int, reverse: bool, **operands: Array) -> Arrays:
    return call_handler(
        "conv_forward",
        kernel_operands(operands, reverse),
        wanted,
        in_place=("state",),
        silu=silu,
        start=start,
        reverse=reverse,
    )


def backward(wanted: Types, *, silu: bool, start: int, reverse: bool, **operands: Array) -> Arrays:
    (b, t, columns), (k, d) = operands["x"].shape, operands["weight"].shape
    y, parts = jax.ShapeDtypeStruct((b, t, d), operands["x"].dtype), _parts(b, t, d)
    if "d_y" not in operands:
        operands["d_y"] = jnp.zeros_like(y)

    def call(results: Mapping[str, jax.ShapeDtypeStruct | None]) -> Arrays:
        inputs = kernel_operands(operands, reverse)
        return call_handler("conv_backward", inputs, results, silu=silu, start=start, reverse=reverse)

    if wanted.keys() == {"d_state"}:
        return call(wanted)
    results = call(
        {
            "d_x": y,
            "d_state": wanted.get("d_state"),
            "d_weight": jax.ShapeDtypeStruct((b, parts, k, d), jnp.float32),
            "d_bias": jax.ShapeDtypeStruct((b, parts, d), jnp.float32) if "d_bias" in wanted else None,
        }
    )
    # XLA fuses the padding into the sum with the other windows' gradients.
    d_x = jnp.pad(results["d_x"], [(0, 0), (0, 0), (start, columns - start - d)])
    return results | {"d_x": d_x} | {name: results[name].sum(axis=1) for name in wanted.keys() & {"d_weight", "d_bias"}}


def _parts(b: int, t: int, d: int) -> int:
    """How many blocks share a row. Each writes a partial sum, so there are only as many as keep the card full."""
    shortest, longest, channels, enough_blocks = 64, 512, 128, 768
    filling = -(-enough_blocks // (b * -(-d // channels)))
    return min(max(filling, -(-t // longest)), -(-t // shortest))
