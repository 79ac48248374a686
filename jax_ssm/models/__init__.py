"""Pretrained Mamba, hybrid and transformer models: load, run, fine-tune and save them."""

from jax_ssm.models._checkpoint.load import load
from jax_ssm.models._checkpoint.save import save
from jax_ssm.models._generate import generate
from jax_ssm.models._lora import add_lora, merge_lora
from jax_ssm.models._model import CausalLM
from jax_ssm.models._state import Pool, State

__all__ = [
    "CausalLM",
    "Pool",
    "State",
    "add_lora",
    "generate",
    "load",
    "merge_lora",
    "save",
]
