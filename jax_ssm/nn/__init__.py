"""Flax NNX layers on the ops."""

from jax_ssm.nn._attention import Attention
from jax_ssm.nn._experts import Experts
from jax_ssm.nn._gated_delta_net import GatedDeltaNet
from jax_ssm.nn._gated_norm import GatedRMSNorm
from jax_ssm.nn._mamba import Mamba
from jax_ssm.nn._mamba2 import Mamba2
from jax_ssm.nn._mamba3 import Mamba3
from jax_ssm.nn._mesh import MeshAxes
from jax_ssm.nn._recurrent import MambaState

__all__ = [
    "Attention",
    "Experts",
    "GatedDeltaNet",
    "GatedRMSNorm",
    "Mamba",
    "Mamba2",
    "Mamba3",
    "MambaState",
    "MeshAxes",
]
