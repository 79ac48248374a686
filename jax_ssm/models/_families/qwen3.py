"""Qwen3 without experts: Llama with a norm on each head's queries and keys, and the windows of Qwen2."""

from jax_ssm.models._architecture import Architecture
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import llama, qwen2


def describe(config: Config) -> Architecture:
    return llama.transformer(
        config,
        qwen2.windows(config),
        kv_heads=32,
        head_dim=config.size("head_dim", 128),
        qk_norm="head",
        epsilon=config.nonnegative("rms_norm_eps", 1e-6),
    )
