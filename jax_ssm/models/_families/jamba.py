"""Jamba without experts: Mamba with norms on `dt`, `B` and `C`, and attention without RoPE in every few layers."""

from functools import partial

from jax_ssm import nn
from jax_ssm.models._architecture import Architecture, Branch, Names
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts


def describe(config: Config) -> Architecture:
    experts = config.either("num_local_experts", "num_experts")
    if config.values.get(experts) not in (0, 1):
        config.fail(experts, "must be 1, since jax_ssm does not support experts")
    epsilon, depth = config.nonnegative("rms_norm_eps", 1e-6), config.depth("num_hidden_layers")
    period, offset = config.size("attn_layer_period", 8), config.count("attn_layer_offset", 4)
    if offset >= period:
        config.fail("attn_layer_offset", f"must be below attn_layer_period, {period}")
    build = partial(
        nn.Mamba,
        state_size=config.size("mamba_d_state", 16),
        conv_width=config.size("mamba_d_conv", 4),
        expand=config.size("mamba_expand", 2),
        dt_rank=config.size("mamba_dt_rank") if config.has("mamba_dt_rank") else None,
        use_bias=config.flag("mamba_proj_bias", False),
        use_conv_bias=config.flag("mamba_conv_bias", True),
        use_norms=True,
        use_norm_scales=True,
        epsilon=epsilon,
        **parts.mamba_initialization(config, depth),
    )
    mamba = parts.mixer_stage(Branch("mamba", "mamba", build))
    attention = parts.mixer_stage(parts.attention(config, kv_heads=8, use_bias=False))
    mlp = parts.gated_mlp(config, config.size("intermediate_size"), stored_as="feed_forward", use_bias=False)
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[
            [attention if i % period == offset else mamba, parts.mlp_stage(mlp, "pre_ff_layernorm")]
            for i in range(depth)
        ],
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", False),
        names=Names(final_norm="model.final_layernorm"),
    )
