"""Serves a model to many requests at once."""

from jax_ssm.serving._sampling import Sampling

__all__ = ["Sampling"]
