"""The operands and scratch of the kernels in `ffi/softmax`."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.buffers import Buffers
from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._ops.softmax.xla import bias

_MAX_RANK = 9
_MAX_EXTENT = 2**30
_FEW_ROWS, _WIDE_ROW = 64, 32768  # with no more rows and more columns than these, several blocks share a row
_ENOUGH_BLOCKS, _SHORTEST_PART = 256, 4096


def obstacle(shape: tuple[int, ...]) -> str | None:
    if len(shape) > _MAX_RANK:
        return f"x has {len(shape)} axes, past the kernels' limit of {_MAX_RANK}"
    return "x has 2**30 rows or columns, or more" if max(math.prod(shape[:-1]), shape[-1]) >= _MAX_EXTENT else None


def forward(wanted: Types, *, scale: float, **operands: Array) -> Arrays:
    y = call_handler("softmax_forward", operands, _results("y", operands["x"]), scale=scale)["y"]
    return {"y": y, "probabilities": y}


def backward(wanted: Types, *, probabilities: Array, d_y: Array, scale: float, **operands: Array) -> Arrays:
    if wanted.keys() == {"d_x"}:
        return {"d_x": _pull_back(probabilities, d_y, scale)}

    # These gradients are long sums that mostly cancel, so they need y in float32.
    if probabilities.dtype != jnp.float32:
        probabilities = forward(wanted, scale=scale, **operands | {"x": operands["x"].astype(jnp.float32)})["y"]
    d_logits = _pull_back(probabilities, d_y.astype(jnp.float32), 1.0)

    def per_row(x: Array) -> Array:
        """With a copy for each index of b, whose gradient is then not summed over b."""
        return jnp.broadcast_to(x.astype(jnp.float32), (len(d_y), *x.shape[1:]))

    def added(mask: Array, slopes: Array | None) -> Array:
        return jnp.broadcast_to(bias(mask, slopes), d_logits.shape)

    point = jax.tree.map(per_row, (operands["mask"], operands.get("slopes")))
    d_mask, d_slopes = jax.vjp(added, *point)[1](d_logits)
    return {"d_x": d_logits * scale, "d_mask": d_mask, "d_slopes": d_slopes}


def _pull_back(y: Array, d_y: Array, scale: float) -> Array:
    return call_handler("softmax_backward", {"y": y, "d_y": d_y}, _results("d_x", y), scale=scale)["d_x"]


def _results(name: str, like: Array) -> Buffers:
    rows, width = math.prod(like.shape[:-1]), like.shape[-1]
    partials = None
    if rows <= _FEW_ROWS and width > _WIDE_ROW:
        partials = jax.ShapeDtypeStruct((rows, min(_ENOUGH_BLOCKS // rows, width // _SHORTEST_PART), 2), jnp.float32)
    return {name: jax.ShapeDtypeStruct(like.shape, like.dtype), "partials": partials}
