"""Llama, and the models that share its layout, such as SmolLM."""

from jax_ssm.models._architecture import Architecture, Branch, LayerPlan, Names
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts


def describe(config: Config) -> Architecture:
    layer = LayerPlan(
        attention=Branch(parts.attention(config, kv_heads=None)),
        mlp=Branch(parts.gated_mlp(config, config.size("intermediate_size"))),
    )
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[layer] * config.depth("num_hidden_layers"),
        epsilon=config.number("rms_norm_eps", 1e-6),
        tied=config.flag("tie_word_embeddings", False),
        names=Names(),
    )
