"""The operands of the kernels in `ffi/dispatch`."""

from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler


def dispatch(wanted: Types, **operands: Array) -> Arrays:
    return call_handler("dispatch_forward", operands, wanted)


def combine(wanted: Types, **operands: Array) -> Arrays:
    return call_handler("dispatch_combine", operands, wanted)
