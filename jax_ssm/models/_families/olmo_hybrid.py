"""OLMo Hybrid: Gated DeltaNet or attention, and then an MLP. A layer with attention has its norms after these."""

from dataclasses import replace
from functools import partial

from jax_ssm import nn
from jax_ssm.models._architecture import Architecture, Branch, Names, Stage
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts
from jax_ssm.models._families.rope import has_null_base, read_rope

_CONVOLUTIONS = ("q_conv1d", "k_conv1d", "v_conv1d")
NAMES = Names(
    aliases={
        r"\.attention_layer_norm\.": ".input_layernorm.",
        r"\.feedforward_layer_norm\.": ".post_attention_layernorm.",
    },
    pieces={"conv1d": _CONVOLUTIONS},
    unread=("mtp.",),
)

_DEFAULTS = {
    "vocab_size": 100352,
    "hidden_size": 3840,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 30,
}


def describe(config: Config) -> Architecture:
    config = replace(config, values={**_DEFAULTS, **config.values})
    epsilon, depth = config.nonnegative("rms_norm_eps", 1e-6), config.depth("num_hidden_layers")
    mlp = parts.gated_mlp(config, config.size("intermediate_size"), use_bias=False)
    recurrent = [parts.mixer_stage(_delta(config)), parts.mlp_stage(mlp)]
    attending = _attention_layer(config, epsilon, mlp)
    if config.has("layer_types"):
        layers = config.kinds("layer_types", {"linear_attention": recurrent, "full_attention": attending}, depth=depth)
    else:
        layers = [attending if i % 4 == min(3, depth - 1) else recurrent for i in range(depth)]
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=layers,
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", False),
        names=NAMES,
    )


def _delta(config: Config) -> Branch:
    usual = config.size("num_attention_heads")
    heads = parts.delta_heads(config, usual, usual)
    key_dim = config.size("linear_key_head_dim", 3 * config.size("hidden_size") // (4 * heads["num_key_heads"]))
    low, high = sorted([config.positive("linear_dt_min", 1e-3), config.positive("linear_dt_max", 1e-1)])
    floor = config.nonnegative("linear_dt_init_floor", 1e-4)
    build = partial(
        nn.GatedDeltaNet,
        **heads,
        head_dim=config.size("linear_value_head_dim", 2 * key_dim),
        key_dim=key_dim,
        conv_width=config.size("linear_conv_kernel_dim", 4),
        negative_eigenvalues=config.flag("linear_allow_neg_eigval", True),
        epsilon=1e-5,  # whatever rms_norm_eps is
        dt_init_range=(max(low, floor), max(high, floor)),
    )
    return Branch("delta", "linear_attn", build, dict.fromkeys(_CONVOLUTIONS, "conv1d"))


def _attention_layer(config: Config, epsilon: float, mlp: Branch) -> list[Stage]:
    rope = None if has_null_base(config) else read_rope(config, parts.head_dim(config))
    attention = parts.attention(config, kv_heads=None, rope=rope, qk_norm="all", epsilon=epsilon)
    return [
        parts.mixer_stage(attention, norm=None, post_norm="post_attention_layernorm"),
        parts.mlp_stage(mlp, norm=None, post_norm="post_feedforward_layernorm"),
    ]
