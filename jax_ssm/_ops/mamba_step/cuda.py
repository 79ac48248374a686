"""The operands and scratch of the handler in `ffi/mamba_step`."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._ops.fused_step import call_in_place
from jax_ssm._ops.mamba_step import xla
from jax_ssm._ops.project import pair
from jax_ssm._ops.project.xla import Settings

_MAX_WIDTH, _MAX_STATE_SIZE, _MAX_PROJECTED = 4, 16, 512
_TILES = (256, 128, 64, 32)  # the channels of a block; few blocks leave the most multiprocessors to `out_proj`
_X_PROJ_BYTES, _DT_PROJ_BYTES = 96 << 10, 88 << 10  # a block's part of each, which it keeps in shared memory


def serves(operands: Arrays) -> bool:
    """Whether the two kernels between the projections are made for these weights."""
    x_proj, n = operands["x_proj"], operands["A_log"].shape[1]
    return (
        len(operands["conv_kernel"]) <= _MAX_WIDTH
        and n in range(4, _MAX_STATE_SIZE + 1, 4)
        and x_proj.shape[1] <= _MAX_PROJECTED
        and x_proj.shape[1] * x_proj.dtype.itemsize % 16 == 0
        and all(x.dtype != jnp.float64 for x in operands.values())
    )


def layer(
    wanted: Types, *, inward: Settings, outward: Settings, epsilon: float | None, reverse: bool, **operands: Array
) -> Arrays:
    if not pair.serves(operands, inward, outward):  # `vmap` has folded its axis into the rows
        return xla.layer(**operands, inward=inward, outward=outward, epsilon=epsilon, reverse=reverse)
    rows, rank, (channels, columns) = len(operands["x"]), len(operands["dt_proj"]), operands["x_proj"].shape
    widest = min(_X_PROJ_BYTES // columns, _DT_PROJ_BYTES // rank) // inward.dtype.itemsize
    tile = next(tile for tile in _TILES if tile <= widest)
    shapes = dict.fromkeys(("x", "z", "convolved", "mixed"), (rows, 1, channels))
    operands, results, attributes = pair.for_handler(wanted, operands, shapes, inward, outward)
    results["partials"] = jax.ShapeDtypeStruct((rows, -(-channels // tile), columns), jnp.float32)
    attributes |= xla.SOFTPLUS._asdict() | {"tile": tile, "normalizes": epsilon is not None, "epsilon": epsilon or 0.0}
    return call_in_place("mamba_step_layer", operands, results, reverse=reverse, **attributes)
