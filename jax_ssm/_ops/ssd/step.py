"""The operands of the kernel in `ffi/ssd/step.cu`, which takes the tokens one by one."""

import jax
from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._core.sequences.cuda import kernel_operands
from jax_ssm._ops.step_size import StepSize


def forward(wanted: Types, *, step_size: StepSize, reverse: bool, **operands: Array) -> Arrays:
    """`B` and `C` have one dtype."""
    y = jax.ShapeDtypeStruct(operands["x"].shape, operands["x"].dtype)
    return call_handler(
        "ssd_step",
        kernel_operands(operands, reverse),
        {"y": y, "state": wanted.get("state")},
        in_place=("state",),
        reverse=reverse,
        **step_size._asdict(),
    )
