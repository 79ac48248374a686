"""The operands of the kernel in `ffi/project`."""

from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._ops.project import xla


def serves(operands: Arrays, settings: xla.Settings) -> bool:
    return False


def forward(wanted: Types, *, settings: xla.Settings, **operands: Array) -> Arrays:
    raise NotImplementedError
