"""Pretrained Mamba, hybrid and Llama models: load, run, fine-tune and save them."""

from jax_ssm.models._checkpoint.load import load
from jax_ssm.models._checkpoint.save import save
from jax_ssm.models._generate import generate
from jax_ssm.models._model import CausalLM

__all__ = [
    "CausalLM",
    "generate",
    "load",
    "save",
]
