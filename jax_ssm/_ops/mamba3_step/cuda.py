"""The operands of the kernel in `ffi/mamba3/step.cu`."""

import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays, Types
from jax_ssm._ops.fused_step import call_mixer
from jax_ssm._ops.mamba3_step.formulas import Weights


def forward(wanted: Types, *, min_rate: float, epsilon: float, reverse: bool, **operands: Array) -> Arrays:
    operands |= {name: operands[name].astype(jnp.float32) for name in operands.keys() & Weights._fields}
    operands["B"] = lax.collapse(operands["B"], 1, 3)  # the token-by-token kernels find `g` and `n` on axes 2 and 3
    return call_mixer("mamba3_step", operands, reverse=reverse, min_rate=min_rate, epsilon=epsilon)
