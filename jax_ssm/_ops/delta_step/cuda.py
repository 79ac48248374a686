"""The operands and scratch of the handlers in `ffi/delta_step`."""

import functools

from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._ops.delta_step import xla
from jax_ssm._ops.fused_step import call_layer, call_mixer
from jax_ssm._ops.project.cuda import MANY_ROWS
from jax_ssm._ops.project.pair import serves
from jax_ssm._ops.project.xla import Settings


def mixer(wanted: Types, *, rule: xla.Rule, reverse: bool, **operands: Array) -> Arrays:
    return call_mixer("delta_step_mixer", operands, reverse=reverse, **rule._asdict())


def layer(
    wanted: Types, *, inward: Settings, outward: Settings, rule: xla.Rule, reverse: bool, **operands: Array
) -> Arrays:
    if not serves(operands, inward, outward, MANY_ROWS):  # `vmap` has folded its axis into the rows
        mix = functools.partial(mixer, wanted, rule=rule, reverse=reverse)
        return xla.layer(**operands, inward=inward, outward=outward, mix=mix)
    shapes = xla.mixer_shapes(operands["x"], operands)
    return call_layer(
        "delta_step_layer", wanted, operands, shapes, inward=inward, outward=outward, reverse=reverse, **rule._asdict()
    )
