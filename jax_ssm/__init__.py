"""CUDA kernels for Mamba, Mamba-2, Mamba-3, the gated delta rule, attention and expert layers, in JAX."""

from jax_ssm import reference
from jax_ssm._ops.attention.affine import Affine
from jax_ssm._ops.attention.api import decode_attention
from jax_ssm._ops.attention.cache import KVCache
from jax_ssm._ops.attention.rope import Rope
from jax_ssm._ops.conv.api import causal_conv1d
from jax_ssm._ops.cross_entropy.api import linear_cross_entropy
from jax_ssm._ops.delta.api import gated_delta_rule
from jax_ssm._ops.flash_attention.api import attention
from jax_ssm._ops.grouped_matmul.api import grouped_matmul
from jax_ssm._ops.scale_shift.api import scale_shift
from jax_ssm._ops.scan.api import selective_scan
from jax_ssm._ops.softmax.alibi import alibi_slopes
from jax_ssm._ops.softmax.api import softmax
from jax_ssm._ops.ssd.api import ssd

__all__ = [
    "Affine",
    "KVCache",
    "Rope",
    "alibi_slopes",
    "attention",
    "causal_conv1d",
    "decode_attention",
    "gated_delta_rule",
    "grouped_matmul",
    "linear_cross_entropy",
    "reference",
    "scale_shift",
    "selective_scan",
    "softmax",
    "ssd",
]
