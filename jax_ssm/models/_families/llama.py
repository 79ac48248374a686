"""Llama, and the models that share its layout, such as SmolLM."""

from collections.abc import Sequence
from typing import Any

from jax_ssm.models._architecture import Architecture
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts
from jax_ssm.models._families.rope import read_rope


def describe(config: Config) -> Architecture:
    windows = [None] * config.depth("num_hidden_layers")
    return transformer(config, windows, kv_heads=None, mlp_bias=config.flag("mlp_bias", False))


def transformer(
    config: Config, windows: Sequence[int | None], *, mlp_bias: bool = False, **options: Any
) -> Architecture:
    """Llama's layout, with a window for each layer. `options` are those of `parts.attention`."""
    rope = read_rope(config, options.get("head_dim") or parts.head_dim(config))
    mlp = parts.mlp_stage(parts.gated_mlp(config, config.size("intermediate_size"), use_bias=mlp_bias))
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[
            [parts.mixer_stage(parts.attention(config, rope=rope, window=window, **options)), mlp] for window in windows
        ],
        epsilon=config.nonnegative("rms_norm_eps", 1e-6),
        tied=config.flag("tie_word_embeddings", False),
    )
