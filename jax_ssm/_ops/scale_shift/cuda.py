"""The operands of the kernel in `ffi/scale_shift`."""

from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler


def forward(wanted: Types, **operands: Array) -> Arrays:
    return call_handler("scale_shift_forward", operands, wanted)
