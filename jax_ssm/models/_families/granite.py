"""Granite-4.0-H without experts: Mamba-2 or attention, and then an MLP."""

from dataclasses import replace

from jax_ssm.models._architecture import Architecture
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts
from jax_ssm.models._families.rope import read_rope

_MLP_NAMES = {"gate_proj": "input_linear", "up_proj": "input_linear", "down_proj": "output_linear"}
_ATTENDS = {"mamba": False, "linear_attention": False, "attention": True, "full_attention": True}


def describe(config: Config) -> Architecture:
    if config.values.get("num_local_experts") != 0:
        config.fail("num_local_experts", "must be 0, since jax_ssm does not support experts")
    config.choice("normalization_function", "rmsnorm")
    epsilon, after = config.nonnegative("rms_norm_eps", 1e-6), config.number("residual_multiplier", 1.0)
    listed = config.either("layer_types", "layers_block_type")
    attending = config.kinds(listed, _ATTENDS) if config.has(listed) else [False] * config.depth("num_hidden_layers")
    rotates = config.choice("position_embedding_type", "nope", "rope") == "rope"
    rope = read_rope(config, parts.head_dim(config)) if rotates else None
    attention = parts.attention(config, kv_heads=None, rope=rope, scale=config.number("attention_multiplier", 1.0))
    mamba = parts.hybrid_mamba2(config, epsilon, len(attending))
    mlp = parts.gated_mlp(config, config.size("shared_intermediate_size", 1024), stored_as="shared_mlp")
    second = parts.mlp_stage(replace(mlp, renames=_MLP_NAMES, after=after))
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[[parts.mixer_stage(replace(attention if each else mamba, after=after)), second] for each in attending],
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", False),
        embedding_multiplier=config.number("embedding_multiplier", 1.0),
        logit_multiplier=1 / config.positive("logits_scaling", 1.0),
    )
