"""Falcon-H1: Mamba-2 and attention side by side in each layer, with a multiplier on nearly every edge."""

from dataclasses import replace

from jax_ssm.models._architecture import Architecture, Branch
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts
from jax_ssm.models._families.bamba import NAMES
from jax_ssm.models._families.rope import read_rope


def describe(config: Config) -> Architecture:
    config.choice("mamba_use_mlp", True)
    epsilon, depth = config.nonnegative("rms_norm_eps", 1e-5), config.depth("num_hidden_layers")
    expanded = config.values.get("mamba_d_ssm", 1024) is None
    mamba = parts.hybrid_mamba2(
        config,
        epsilon,
        depth,
        channels=None if expanded else config.size("mamba_d_ssm", 1024),
        use_out_bias=config.flag("projectors_bias", False),
        use_norm=config.flag("mamba_rms_norm", False),
        norm_before_gate=config.flag("mamba_norm_before_gate", True),
        multipliers=config.numbers("ssm_multipliers", (1.0,) * 5),
    )
    scale = config.number("key_multiplier", 1.0) * parts.head_dim(config) ** -0.5
    attention = parts.attention(config, kv_heads=8, scale=scale, rope=read_rope(config, parts.head_dim(config)))
    gate, down = config.numbers("mlp_multipliers", (1.0, 1.0))
    mlp = parts.gated_mlp(config, config.size("intermediate_size"), stored_as="feed_forward", gate_multiplier=gate)

    def multiplied(branch: Branch, prefix: str) -> Branch:
        before, after = (config.number(f"{prefix}_{side}_multiplier", 1.0) for side in ("in", "out"))
        return replace(branch, before=before, after=after)

    layer = [
        parts.mixer_stage(multiplied(mamba, "ssm"), multiplied(attention, "attention")),
        parts.mlp_stage(replace(mlp, after=down), "pre_ff_layernorm"),
    ]
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[layer] * depth,
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", False),
        names=NAMES,
        embedding_multiplier=config.number("embedding_multiplier", 1.0),
        logit_multiplier=config.number("lm_head_multiplier", 1.0),
    )
