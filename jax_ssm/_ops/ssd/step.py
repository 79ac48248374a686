"""The operands of the kernel in `ffi/ssd/step.cu`, which takes the tokens one by one."""

from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._ops.matrix_state import call_step
from jax_ssm._ops.step_size import StepSize


def forward(wanted: Types, *, step_size: StepSize, reverse: bool, **operands: Array) -> Arrays:
    """`B` and `C` have one dtype."""
    return call_step("ssd_step", wanted, operands, reverse=reverse, **step_size._asdict())
