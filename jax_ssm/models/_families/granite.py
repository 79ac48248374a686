"""Granite-4.0-H: Mamba-2 or attention, and then an MLP. If there are experts, that MLP is their shared one."""

from dataclasses import replace

from jax_ssm.models._architecture import Architecture, Branch, Names
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts
from jax_ssm.models._families.rope import read_rope

_MLP_NAMES = {"gate_proj": "input_linear", "up_proj": "input_linear", "down_proj": "output_linear"}
_EXPERTS_NAMES = {
    "gate": "block_sparse_moe.router.layer",
    "experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "experts.down_proj": "block_sparse_moe.output_linear.weight",
    **{f"shared_expert.{module}": f"shared_mlp.{name}" for module, name in _MLP_NAMES.items()},
}
# `transformers` 5 has other names in memory, and can write those.
_ALIASES = {
    r"\.router\.weight$": ".router.layer.weight",
    r"\.experts\.gate_up_proj$": ".input_linear.weight",
    r"\.experts\.down_proj$": ".output_linear.weight",
}
_ATTENDS = {"mamba": False, "linear_attention": False, "attention": True, "full_attention": True}


def describe(config: Config) -> Architecture:
    config.choice("normalization_function", "rmsnorm")
    epsilon, after = config.nonnegative("rms_norm_eps", 1e-6), config.number("residual_multiplier", 1.0)
    listed = config.either("layer_types", "layers_block_type")
    attending = config.kinds(listed, _ATTENDS) if config.has(listed) else [False] * config.depth("num_hidden_layers")
    rotates = config.choice("position_embedding_type", "nope", "rope") == "rope"
    rope = read_rope(config, parts.head_dim(config)) if rotates else None
    attention = parts.attention(config, kv_heads=None, rope=rope, scale=config.number("attention_multiplier", 1.0))
    mamba = parts.hybrid_mamba2(config, epsilon, len(attending))
    second = parts.mlp_stage(replace(_mlp(config), after=after))
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[[parts.mixer_stage(replace(attention if each else mamba, after=after)), second] for each in attending],
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", False),
        names=Names(aliases=_ALIASES, unread=("mtp.",), stacked=True),
        embedding_multiplier=config.number("embedding_multiplier", 1.0),
        logit_multiplier=1 / config.positive("logits_scaling", 1.0),
    )


def _mlp(config: Config) -> Branch:
    shared = config.size("shared_intermediate_size", 1024)
    if not config.count("num_local_experts", 8):
        return replace(parts.gated_mlp(config, shared, stored_as="shared_mlp"), renames=_MLP_NAMES)
    config.choice("hidden_act", *parts.SILU)
    count, hidden = config.size("num_local_experts", 8), config.size("intermediate_size", 11008)
    experts = parts.experts(config, count, top_k=2, stored_as="", hidden_features=hidden, shared_features=shared)
    return replace(experts, renames=_EXPERTS_NAMES)
