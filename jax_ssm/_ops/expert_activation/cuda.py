"""The operands of the kernels in `ffi/expert_activation`."""

from jax import Array

from jax_ssm._core.buffers import buffer_like
from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler


def forward(wanted: Types, *, gated: bool, **operands: Array) -> Arrays:
    return call_handler("expert_activation_forward", operands, wanted, gated=gated)


def backward(wanted: Types, *, gated: bool, **operands: Array) -> Arrays:
    results = {f"d_{name}": buffer_like(operands[name]) for name in ("x", "weights")}
    return call_handler("expert_activation_backward", operands, results, gated=gated)
