"""Every op again, as the shortest token-by-token `jax.numpy` that states its mathematics. Slow, and unchecked."""

from jax_ssm.reference._conv import causal_conv1d
from jax_ssm.reference._scan import selective_scan
from jax_ssm.reference._ssd import ssd

__all__ = [
    "causal_conv1d",
    "selective_scan",
    "ssd",
]
