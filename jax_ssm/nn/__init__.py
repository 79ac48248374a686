"""Flax NNX layers on the ops."""

from jax_ssm.nn._mesh import MeshAxes

__all__ = [
    "MeshAxes",
]
