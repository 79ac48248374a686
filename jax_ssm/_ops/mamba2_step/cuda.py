"""The operands and scratch of the handlers in `ffi/mamba2_step`."""

import functools

from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._ops.fused_step import call_layer, call_mixer
from jax_ssm._ops.mamba2_step import xla
from jax_ssm._ops.project.cuda import MANY_ROWS
from jax_ssm._ops.project.pair import serves
from jax_ssm._ops.project.xla import Settings
from jax_ssm._ops.step_size import StepSize


def mixer(wanted: Types, *, step_size: StepSize, reverse: bool, **operands: Array) -> Arrays:
    return call_mixer("mamba2_step_mixer", operands, reverse=reverse, **step_size._asdict())


def layer(
    wanted: Types, *, inward: Settings, outward: Settings, step_size: StepSize, reverse: bool, **operands: Array
) -> Arrays:
    if not serves(operands, inward, outward, MANY_ROWS):  # `vmap` has folded its axis into the rows
        mix = functools.partial(mixer, wanted, step_size=step_size, reverse=reverse)
        return xla.layer(**operands, inward=inward, outward=outward, mix=mix)
    shapes = xla.mixer_shapes(operands["x"], operands)
    return call_layer(
        "mamba2_step_layer",
        wanted,
        operands,
        shapes | {"z": shapes["x"]},
        inward=inward,
        outward=outward,
        reverse=reverse,
        **step_size._asdict(),
    )
