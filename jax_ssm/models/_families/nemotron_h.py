"""Nemotron-H without experts: each layer is one of Mamba-2, attention without RoPE, and an MLP."""

import dataclasses
from functools import partial

from jax_ssm import nn
from jax_ssm.models._architecture import Architecture, Branch
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import mamba, parts
from jax_ssm.nn._mlp import MLP

NAMES = dataclasses.replace(mamba.NAMES, aliases={r"^model\.": "backbone.", **mamba.NAMES.aliases})

_KINDS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "mamba"),
    **dict.fromkeys(("*", "attention", "full_attention"), "attention"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
}


def describe(config: Config) -> Architecture:
    config.choice("mamba_hidden_act", *parts.SILU)
    config.choice("mlp_hidden_act", "relu2")
    config.choice("sliding_window", None)
    epsilon = config.nonnegative("layer_norm_epsilon", 1e-5)
    kinds = config.kinds(config.either("layers_block_type", "layer_types", "hybrid_override_pattern"), _KINDS)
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
        **parts.mamba_initialization(config, len(kinds)),
    )
    head_dim = config.size(config.either("head_dim", "attention_head_dim"), 128)
    mlp = partial(MLP, hidden_features=config.size("intermediate_size"), use_bias=config.flag("mlp_bias", False))
    attention = parts.attention(config, kv_heads=8, stored_as="mixer", head_dim=head_dim)
    stages = {
        "mamba": parts.mixer_stage(Branch("mamba", "mixer", mixer), norm="norm"),
        "attention": parts.mixer_stage(attention, norm="norm"),
        "mlp": parts.mlp_stage(Branch("mlp", "mixer", mlp), "norm"),
    }
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[[stages[kind]] for kind in kinds],
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", False),
        names=NAMES,
    )
