"""LFM2: a gated short convolution or attention, and then an MLP."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from jax_ssm.models._architecture import Architecture, Branch, Names
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts
from jax_ssm.models._families.rope import read_rope
from jax_ssm.nn._mlp import MLP
from jax_ssm.nn._short_conv import ShortConv

NAMES = Names(final_norm="model.embedding_norm")


def describe(config: Config) -> Architecture:
    return hybrid(config, [feed_forward(_mlp_size(config))] * config.depth("num_hidden_layers"), NAMES)


def hybrid(config: Config, mlps: Sequence[Branch], names: Names) -> Architecture:
    """A layer for each of `mlps`."""
    epsilon, depth = config.nonnegative("norm_eps", 1e-5), len(mlps)
    rope = read_rope(config, parts.head_dim(config), base=1e6)
    attention = replace(
        parts.attention(config, kv_heads=8, rope=rope, qk_norm="head", epsilon=epsilon, use_bias=False),
        renames={"q_norm": "q_layernorm", "k_norm": "k_layernorm", "o_proj": "out_proj"},
    )
    conv = short_conv(config, config.size("conv_L_cache", 3))
    if config.has("layer_types"):
        mixers = config.kinds("layer_types", {"conv": conv, "full_attention": attention}, depth=depth)
    else:
        attending = config.layer_indices("full_attn_idxs", range(depth))
        mixers = [attention if i in attending else conv for i in range(depth)]
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[
            [parts.mixer_stage(mixer, norm="operator_norm"), parts.mlp_stage(mlp, "ffn_norm")]
            for mixer, mlp in zip(mixers, mlps, strict=True)
        ],
        epsilon=epsilon,
        tied=config.flag(config.either("tie_embedding", "tie_word_embeddings"), True),
        names=names,
    )


def short_conv(config: Config, width: int) -> Branch:
    return Branch("conv", "conv", partial(ShortConv, conv_width=width, use_bias=config.flag("conv_bias", False)))


def feed_forward(size: int) -> Branch:
    renames = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    return Branch("mlp", "feed_forward", partial(MLP, hidden_features=size, gated=True), renames)


def _mlp_size(config: Config) -> int:
    """The config may state the size of an ungated MLP, of which a gated one takes two thirds."""
    size = config.size(config.either("block_ff_dim", "intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim", True):
        return size
    size = int(config.positive("block_ffn_dim_multiplier", 1.0) * (2 * size // 3))
    return size + -size % config.size("block_multiple_of", 256)
