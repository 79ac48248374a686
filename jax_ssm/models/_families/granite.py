"""Granite-4.0-H without experts: Mamba-2 or attention, and then an MLP."""

from jax_ssm.models._architecture import Architecture, Branch, LayerPlan, Names
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts

NAMES = Names(gate="shared_mlp.input_linear", up="shared_mlp.input_linear", down="shared_mlp.output_linear")


def describe(config: Config) -> Architecture:
    if config.values.get("num_local_experts") != 0:
        config.fail("num_local_experts", "must be 0, since jax_ssm does not support experts")
    config.choice("normalization_function", "rmsnorm")
    epsilon, after = config.number("rms_norm_eps", 1e-6), config.number("residual_multiplier", 1.0)
    rotated = float(config.choice("position_embedding_type", "nope", "rope") == "rope")
    attend = parts.attention(config, kv_heads=None, rotated=rotated, scale=config.number("attention_multiplier", 1.0))
    mlp = Branch(parts.gated_mlp(config, config.size("shared_intermediate_size", 1024)), after=after)
    mamba = LayerPlan(mamba=Branch(parts.hybrid_mamba2(config, epsilon), after=after), mlp=mlp)
    attention = LayerPlan(attention=Branch(attend, after=after), mlp=mlp)
    kinds = {"mamba": mamba, "linear_attention": mamba, "attention": attention, "full_attention": attention}
    listed = config.either("layer_types", "layers_block_type")
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=config.kinds(listed, kinds) if config.has(listed) else [mamba] * config.depth("num_hidden_layers"),
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", False),
        names=NAMES,
        embedding_multiplier=config.number("embedding_multiplier", 1.0),
        logit_multiplier=1 / config.positive("logits_scaling", 1.0),
    )
