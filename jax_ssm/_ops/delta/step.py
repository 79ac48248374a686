"""The operands of the kernel in `ffi/delta/step.cu`, which takes the tokens one by one."""

import jax
from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._core.sequences.cuda import kernel_operands


def forward(wanted: Types, *, scale: float, normalize: bool, reverse: bool, **operands: Array) -> Arrays:
    """`x`, `q` and `k` have one dtype."""
    y = jax.ShapeDtypeStruct(operands["x"].shape, operands["x"].dtype)
    return call_handler(
        "delta_recurrent",
        kernel_operands(operands, reverse),
        {"y": y, "state": wanted.get("state")},
        in_place=("state",),
        scale=scale,
        normalize=normalize,
        reverse=reverse,
    )
