"""Nemotron-H without experts: each layer is one of Mamba-2, attention without RoPE, and an MLP."""

import dataclasses
from functools import partial

from jax_ssm import nn
from jax_ssm.models._architecture import Architecture, Branch, LayerPlan
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import mamba, parts
from jax_ssm.models._mlp import MLP

NAMES = dataclasses.replace(
    mamba.NAMES,
    attention="mixer",
    mlp_norm="norm",
    up="mixer.up_proj",
    down="mixer.down_proj",
    aliases={"model.": "backbone.", **mamba.NAMES.aliases},
)


def describe(config: Config) -> Architecture:
    config.choice("mamba_hidden_act", *parts.SILU)
    config.choice("mlp_hidden_act", "relu2")
    config.choice("sliding_window", None)
    epsilon = config.number("layer_norm_epsilon", 1e-5)
    mixer = partial(
        nn.Mamba2,
        num_heads=config.size("mamba_num_heads", 128),
        head_dim=config.size("mamba_head_dim", 64),
        state_size=config.size("ssm_state_size", 128),
        num_groups=config.size(config.either("mamba_n_groups", "n_groups"), 8),
        conv_width=config.size(config.either("mamba_d_conv", "conv_kernel"), 4),
        dt_limit=parts.dt_limit(config, config.either("mamba_dt_limit", "time_step_limit")),
        epsilon=epsilon,
        use_bias=config.flag("use_bias", False),
        use_conv_bias=config.flag(config.either("mamba_conv_bias", "use_conv_bias"), True),
    )
    head_dim = config.size(config.either("head_dim", "attention_head_dim"), 128)
    mlp = partial(MLP, hidden_features=config.size("intermediate_size"), use_bias=config.flag("mlp_bias", False))
    kinds = {
        **dict.fromkeys(("M", "mamba", "linear_attention"), LayerPlan(mamba=Branch(mixer))),
        **dict.fromkeys(
            ("*", "attention", "full_attention"),
            LayerPlan(attention=Branch(parts.attention(config, kv_heads=8, rotated=0, head_dim=head_dim))),
        ),
        **dict.fromkeys(("-", "mlp"), LayerPlan(mlp=Branch(mlp))),
    }
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=config.kinds(config.either("layers_block_type", "layer_types", "hybrid_override_pattern"), kinds),
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", False),
        names=NAMES,
    )
