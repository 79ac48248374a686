"""The operands of the kernel in `ffi/delta/step.cu`, which takes the tokens one by one."""

from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._ops.matrix_state import call_step


def forward(wanted: Types, *, scale: float, normalize: bool, reverse: bool, **operands: Array) -> Arrays:
    """`x`, `q` and `k` have one dtype."""
    return call_step("delta_recurrent", wanted, operands, reverse=reverse, scale=scale, normalize=normalize)
