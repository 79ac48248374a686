"""Bamba: Mamba-2 with attention in a few layers, and an MLP in each."""

from jax_ssm.models._architecture import Architecture, Branch, LayerPlan, Names
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts

NAMES = Names(
    final_norm="model.final_layernorm",
    mlp_norm="pre_ff_layernorm",
    gate="feed_forward.gate_proj",
    up="feed_forward.up_proj",
    down="feed_forward.down_proj",
)


def describe(config: Config) -> Architecture:
    epsilon = config.number("rms_norm_eps", 1e-5)
    mlp = Branch(parts.gated_mlp(config, config.size("intermediate_size")))
    mamba = LayerPlan(mamba=Branch(parts.hybrid_mamba2(config, epsilon)), mlp=mlp)
    attention = LayerPlan(attention=Branch(parts.attention(config, kv_heads=8, rotated=0.5)), mlp=mlp)
    attending = config.get("attn_layer_indices", [], lambda x: isinstance(x, list), "a list of layers")
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[attention if i in attending else mamba for i in range(config.depth("num_hidden_layers"))],
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", False),
        names=NAMES,
    )
