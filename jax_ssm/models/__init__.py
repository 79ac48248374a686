"""Pretrained Mamba, hybrid and Llama models: load, run, fine-tune and save them."""

from jax_ssm.models._generate import generate
from jax_ssm.models._load import load
from jax_ssm.models._model import CausalLM
from jax_ssm.models._save import save

__all__ = [
    "CausalLM",
    "generate",
    "load",
    "save",
]
