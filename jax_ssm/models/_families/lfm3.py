"""LFM3: LFM2 with sliding windows, a RoPE for each type of layer, gated attention and a norm after each branch."""

from dataclasses import replace

from jax_ssm.models._architecture import Architecture, Branch
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import lfm2, parts
from jax_ssm.models._families.rope import read_rope

_TYPES = ("conv", "full_attention", "sliding_attention")
_DEFAULT_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


def describe(config: Config) -> Architecture:
    epsilon = config.nonnegative(config.either("rms_norm_eps", "norm_eps"), 1e-5)
    depth = config.depth("num_hidden_layers")
    if config.has("layer_types"):
        types = config.kinds("layer_types", {kind: kind for kind in _TYPES}, depth=depth)
    else:
        types = [
            "full_attention" if i % 4 == 2 else "sliding_attention" if i % 4 == 0 and i > 0 else "conv"
            for i in range(depth)
        ]
    conv = lfm2.short_conv(config, config.size("conv_L_cache", 7))
    mixers = {kind: conv if kind == "conv" else _attention(config, kind, epsilon) for kind in dict.fromkeys(types)}
    sandwich = config.flag("use_sandwich_norm", True)
    after_mixer, after_mlp = ("post_operator_norm", "post_ffn_norm") if sandwich else (None, None)
    mlp = parts.mlp_stage(lfm2.feed_forward(config.size("intermediate_size")), "ffn_norm", after_mlp)
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[[parts.mixer_stage(mixers[kind], norm="operator_norm", post_norm=after_mixer), mlp] for kind in types],
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", True),
        names=replace(lfm2.NAMES, aliases={r"\.g_proj\.": ".gate_proj."}),
    )


def _attention(config: Config, layer_type: str, epsilon: float) -> Branch:
    if not config.has("rope_parameters"):
        config = replace(config, values={**config.values, "rope_parameters": _DEFAULT_ROPES})
    head_dim, window = config.size("head_dim", 128), None
    if layer_type == "sliding_attention" and (window := config.nullable_size("sliding_window", 256)) is None:
        config.fail("sliding_window", "must be a number of tokens, since some layers are sliding_attention")
    return parts.attention(
        config,
        kv_heads=4,
        num_heads=config.size("num_attention_heads", 16),
        head_dim=head_dim,
        rope=read_rope(config, head_dim, base=1e6, layer_type=layer_type),
        window=window,
        qk_norm="head",
        epsilon=epsilon,
        output_gate="head" if config.flag("use_attention_gate", True) else None,
    )
