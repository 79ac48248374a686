"""Every op again, as the shortest token-by-token `jax.numpy` that states its mathematics. Slow, and unchecked."""

from jax_ssm.reference._attention import decode_attention
from jax_ssm.reference._conv import causal_conv1d
from jax_ssm.reference._cross_entropy import linear_cross_entropy
from jax_ssm.reference._delta import gated_delta_rule
from jax_ssm.reference._flash_attention import attention
from jax_ssm.reference._grouped_matmul import grouped_matmul
from jax_ssm.reference._scale_shift import scale_shift
from jax_ssm.reference._scan import selective_scan
from jax_ssm.reference._softmax import alibi_slopes, softmax
from jax_ssm.reference._ssd import ssd

__all__ = [
    "alibi_slopes",
    "attention",
    "causal_conv1d",
    "decode_attention",
    "gated_delta_rule",
    "grouped_matmul",
    "linear_cross_entropy",
    "scale_shift",
    "selective_scan",
    "softmax",
    "ssd",
]
