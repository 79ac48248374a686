"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without RoPE, an MLP and experts."""

import dataclasses
from functools import partial

from jax_ssm import nn
from jax_ssm.models._architecture import Architecture, Branch
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import mamba, parts
from jax_ssm.nn._mlp import MLP

NAMES = dataclasses.replace(mamba.NAMES, aliases={r"^model\.": "backbone.", **mamba.NAMES.aliases}, unread=("mtp.",))

_KINDS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "mamba"),
    **dict.fromkeys(("*", "attention", "full_attention"), "attention"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
    **dict.fromkeys(("E", "moe"), "experts"),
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
    mlp = partial(MLP, hidden_features=config.size("intermediate_size", 21504), use_bias=config.flag("mlp_bias", False))
    attention = parts.attention(config, kv_heads=8, stored_as="mixer", head_dim=head_dim)
    stages = {
        "mamba": parts.mixer_stage(Branch("mamba", "mixer", mixer), norm="norm"),
        "attention": parts.mixer_stage(attention, norm="norm"),
        "mlp": parts.mlp_stage(Branch("mlp", "mixer", mlp), "norm"),
    }
    if "experts" in kinds:
        stages["experts"] = parts.mlp_stage(_experts(config), "norm")
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[[stages[kind]] for kind in kinds],
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", False),
        names=NAMES,
    )


def _experts(config: Config) -> Branch:
    count = config.size(config.either("num_local_experts", "n_routed_experts"), 8)
    groups, top_groups = config.size("n_group", 1), config.size("topk_group", 1)
    if count % groups:
        config.fail("n_group", f"must divide the {count} routed experts")
    if top_groups > groups:
        config.fail("topk_group", f"must be at most n_group, {groups}")
    experts = parts.experts(
        config,
        count,
        top_k=2,
        stored_as="mixer",
        hidden_features=config.size("moe_intermediate_size", 7688),
        shared_features=config.size("moe_shared_expert_intermediate_size", 7688),
        latent_features=config.nullable_size("moe_latent_size", None),
        gated=False,
        use_bias=config.flag("mlp_bias", False),
        router="sigmoid",
        router_dtype="float32",
        normalize=config.flag("norm_topk_prob", True),
        routed_scale=config.number("routed_scaling_factor", 1.0),
        selection_bias=True,
        num_groups=groups,
        top_groups=top_groups,
    )
    renames = {f"shared_expert.{module}": f"shared_experts.{module}" for module in ("up_proj", "down_proj")}
    return dataclasses.replace(experts, renames=renames)
