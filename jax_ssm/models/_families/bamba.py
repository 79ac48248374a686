"""Bamba: Mamba-2 with attention in a few layers, and an MLP in each."""

from jax_ssm.models._architecture import Architecture, Names
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts
from jax_ssm.models._families.rope import read_rope

NAMES = Names(final_norm="model.final_layernorm")


def describe(config: Config) -> Architecture:
    epsilon, depth = config.nonnegative("rms_norm_eps", 1e-5), config.depth("num_hidden_layers")
    mamba = parts.hybrid_mamba2(config, epsilon, depth)
    attention = parts.attention(config, kv_heads=8, rope=read_rope(config, parts.head_dim(config), rotated=0.5))
    mlp = parts.gated_mlp(config, config.size("intermediate_size"), stored_as="feed_forward")
    attending = config.layer_indices("attn_layer_indices", [])
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[
            [parts.mixer_stage(attention if i in attending else mamba), parts.mlp_stage(mlp, "pre_ff_layernorm")]
            for i in range(depth)
        ],
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", False),
        names=NAMES,
    )
