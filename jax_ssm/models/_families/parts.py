"""The modules that several families describe with the same keys."""

import math
from functools import partial
from typing import Any

from jax_ssm import nn
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families.rope import read_rope
from jax_ssm.models._mlp import MLP

SILU = ("silu", "swish")


def attention(config: Config, *, kv_heads: int | None, rotated: float = 1.0, **options: Any) -> partial[nn.Attention]:
    """`kv_heads` is the family's default, and `rotated` the share of each head that RoPE turns."""
    heads = config.size("num_attention_heads", 32)
    size = options.pop("head_dim", None) or head_dim(config)
    stated = "num_key_value_heads" in config.values  # null means one for each query head
    return partial(
        nn.Attention,
        num_heads=heads,
        num_kv_heads=config.size("num_key_value_heads", heads if stated else kv_heads or heads),
        head_dim=size,
        rope=read_rope(config, size, rotated) if rotated else None,
        use_bias=config.flag("attention_bias", False),
        **options,
    )


def head_dim(config: Config) -> int:
    return config.size("head_dim", max(1, config.size("hidden_size") // config.size("num_attention_heads", 32)))


def gated_mlp(config: Config, size: int, **options: Any) -> partial[MLP]:
    config.choice("hidden_act", *SILU)
    return partial(MLP, hidden_features=size, gated=True, use_bias=config.flag("mlp_bias", False), **options)


def hybrid_mamba2(config: Config, epsilon: float, channels: int | None = None, **options: Any) -> partial[nn.Mamba2]:
    """From the keys that start with `mamba_`."""
    channels = channels or config.size("mamba_expand", 2) * config.size("hidden_size")
    heads = config.size("mamba_n_heads", 128)
    size = config.size("mamba_d_head", channels // heads)
    if heads * size != channels:
        config.fail("mamba_n_heads", f"heads of {size} features must make up the {channels} channels")
    return partial(
        nn.Mamba2,
        num_heads=heads,
        head_dim=size,
        state_size=config.size("mamba_d_state", 256),
        num_groups=config.size("mamba_n_groups", 1),
        conv_width=config.size("mamba_d_conv", 4),
        dt_limit=dt_limit(config, "time_step_limit"),
        epsilon=epsilon,
        use_bias=config.flag("mamba_proj_bias", False),
        use_conv_bias=config.flag("mamba_conv_bias", True),
        **options,
    )


def dt_limit(config: Config, key: str) -> tuple[float, float] | None:
    low, high = config.numbers(key, (0.0, math.inf))
    return None if (low, high) == (0, math.inf) else (low, high)
