"""CUDA kernels for Mamba, Mamba-2 and cached attention, as JAX functions."""

from jax_ssm import reference
from jax_ssm._ops.conv.api import causal_conv1d
from jax_ssm._ops.scan.api import selective_scan
from jax_ssm._ops.ssd.api import ssd

__all__ = [
    "causal_conv1d",
    "reference",
    "selective_scan",
    "ssd",
]
