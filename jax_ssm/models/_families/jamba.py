"""Jamba: Mamba with norms on `dt`, `B` and `C`. Every few layers have attention without RoPE, or experts."""

from dataclasses import replace
from functools import partial

from jax_ssm import nn
from jax_ssm.models._architecture import Architecture, Branch, Names
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts


def describe(config: Config) -> Architecture:
    epsilon, depth = config.nonnegative("rms_norm_eps", 1e-6), config.depth("num_hidden_layers")
    attending = _layers_with(config, "attn", 8, 4, depth)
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
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[
            [attention if i in attending else mamba, parts.mlp_stage(mlp, "pre_ff_layernorm")]
            for i, mlp in enumerate(_mlps(config, depth))
        ],
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", False),
        names=Names(final_norm="model.final_layernorm", unread=("mtp.",)),
    )


def _mlps(config: Config, depth: int) -> list[Branch]:
    size, key = config.size("intermediate_size"), config.either("num_local_experts", "num_experts")
    dense = parts.gated_mlp(config, size, stored_as="feed_forward", use_bias=False)
    if config.count(key, 16) <= 1:
        return [dense] * depth
    count, routing = config.size(key, 16), _layers_with(config, "expert", 2, 1, depth)
    experts = parts.experts(config, count, top_k=2, stored_as="feed_forward", hidden_features=size, normalize=False)
    return [replace(experts, renames={"gate": "router"}) if i in routing else dense for i in range(depth)]


def _layers_with(config: Config, kind: str, period: int, offset: int, depth: int) -> range:
    """`period` and `offset` are the defaults."""
    period, offset = config.size(f"{kind}_layer_period", period), config.count(f"{kind}_layer_offset", offset)
    if offset >= period:
        config.check.fail(
            f"the config's {kind}_layer_offset is {offset}, but must be below {kind}_layer_period, {period}."
        )
    return range(offset, depth, period)
