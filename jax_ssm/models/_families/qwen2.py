"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and perhaps a window in the later layers."""

from jax_ssm.models._architecture import Architecture
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import llama, parts


def describe(config: Config) -> Architecture:
    return llama.transformer(config, windows(config), kv_heads=32, use_bias=True, use_out_bias=False)


def windows(config: Config) -> list[int | None]:
    window = config.nullable_size("sliding_window", 4096) if config.flag("use_sliding_window", False) else None
    first = config.count("max_window_layers", 28)
    return parts.windows(config, window, [i >= first for i in range(config.depth("num_hidden_layers"))])
