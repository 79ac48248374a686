"""Serves a model to many requests at once, with continuous batching and a prefix cache."""

from jax_ssm.serving._engine import Engine
from jax_ssm.serving._output import Output
from jax_ssm.serving._sampling import Sampling

__all__ = ["Engine", "Output", "Sampling"]
