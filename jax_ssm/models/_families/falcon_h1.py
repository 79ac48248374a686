"""Falcon-H1: Mamba-2 and attention side by side in each layer, with a multiplier on nearly every edge."""

from jax_ssm.models._architecture import Architecture, Branch, LayerPlan
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts
from jax_ssm.models._families.bamba import NAMES


def describe(config: Config) -> Architecture:
    config.choice("mamba_use_mlp", True)
    epsilon = config.number("rms_norm_eps", 1e-5)
    expanded = config.values.get("mamba_d_ssm", 1024) is None
    mamba = parts.hybrid_mamba2(
        config,
        epsilon,
        channels=None if expanded else config.size("mamba_d_ssm", 1024),
        use_out_bias=config.flag("projectors_bias", False),
        use_norm=config.flag("mamba_rms_norm", False),
        norm_before_gate=config.flag("mamba_norm_before_gate", True),
        multipliers=config.numbers("ssm_multipliers", (1.0,) * 5),
    )
    scale = config.number("key_multiplier", 1.0) * parts.head_dim(config) ** -0.5
    gate, down = config.numbers("mlp_multipliers", (1.0, 1.0))
    layer = LayerPlan(
        mamba=Branch(mamba, config.number("ssm_in_multiplier", 1.0), config.number("ssm_out_multiplier", 1.0)),
        attention=Branch(
            parts.attention(config, kv_heads=8, scale=scale),
            config.number("attention_in_multiplier", 1.0),
            config.number("attention_out_multiplier", 1.0),
        ),
        mlp=Branch(parts.gated_mlp(config, config.size("intermediate_size"), gate_multiplier=gate), after=down),
    )
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[layer] * config.depth("num_hidden_layers"),
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", False),
        names=NAMES,
        embedding_multiplier=config.number("embedding_multiplier", 1.0),
        logit_multiplier=config.number("lm_head_multiplier", 1.0),
    )
