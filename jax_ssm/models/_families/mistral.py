"""Mistral: Llama with a sliding window."""

from jax_ssm.models._architecture import Architecture
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import llama, parts


def describe(config: Config) -> Architecture:
    window = config.nullable_size("sliding_window", 4096)
    windows = parts.windows(config, window, [True] * config.depth("num_hidden_layers"))
    return llama.transformer(config, windows, kv_heads=8, use_bias=False)
