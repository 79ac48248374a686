"""Qwen3.5 without experts: Gated DeltaNet or gated attention, and then an MLP. Its norms multiply by `1 + w`."""

from dataclasses import replace
from functools import partial
from typing import Any

from jax_ssm import nn
from jax_ssm.models._architecture import Architecture, Branch, Names
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._checkpoint.index import WEIGHTS_KEY
from jax_ssm.models._families import parts
from jax_ssm.models._families.rope import read_rope

NAMES = Names(aliases={r"^model\.language_model\.": "model."}, unread=("model.visual.", "mtp."))

_DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
}
_DELTA_NAMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "in_proj_qkv"),
    **dict.fromkeys(("q_conv1d", "k_conv1d", "v_conv1d"), "conv1d"),
    "g_proj": "in_proj_z",
    "a_proj": "in_proj_a",
    "b_proj": "in_proj_b",
    "o_norm": "norm",
    "o_proj": "out_proj",
}
# The keys at the top of a multimodal config that apply to its language model too, and overrule that one's own.
_OUTER_KEYS = (
    "tie_word_embeddings",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "quantization",
    "quantization_config",
    WEIGHTS_KEY,
)


def text_only(config: Config) -> dict[str, Any]:
    """The config of a checkpoint that holds only the language model of this multimodal one."""
    text = config.section("text_config") if config.has("text_config") else config
    outer = {key: config.values[key] for key in _OUTER_KEYS if config.has(key)}
    return {**text.values, **outer, "model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"]}


def describe(config: Config) -> Architecture:
    config = replace(config, values={**_DEFAULTS, **config.values})
    epsilon, depth = config.nonnegative("rms_norm_eps", 1e-6), config.depth("num_hidden_layers")
    delta, attention = _delta(config, epsilon), _attention(config, epsilon)
    if config.has("layer_types"):
        mixers = config.kinds("layer_types", {"linear_attention": delta, "full_attention": attention}, depth=depth)
    else:
        interval = config.size("full_attention_interval", 4)
        mixers = [delta if (i + 1) % interval else attention for i in range(depth)]
    mlp = parts.mlp_stage(parts.gated_mlp(config, config.size("intermediate_size"), use_bias=False))
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[[parts.mixer_stage(mixer), mlp] for mixer in mixers],
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", False),
        names=NAMES,
        zero_centered_norms=True,
    )


def _delta(config: Config, epsilon: float) -> Branch:
    config.choice("output_gate_type", *parts.SILU)
    build = partial(
        nn.GatedDeltaNet,
        **parts.delta_heads(config, 32, 16),
        head_dim=config.size("linear_value_head_dim", 128),
        key_dim=config.size("linear_key_head_dim", 128),
        conv_width=config.size("linear_conv_kernel_dim", 4),
        epsilon=epsilon,
    )
    return Branch("delta", "linear_attn", build, _DELTA_NAMES)


def _attention(config: Config, epsilon: float) -> Branch:
    """`mrope_section` shares the frequencies among an image's axes. In text those have one position, so it is moot."""
    config.choice("attn_output_gate", True)
    branch = parts.attention(
        config,
        kv_heads=4,
        rope=read_rope(config, parts.head_dim(config), rotated=None),
        qk_norm="head",
        epsilon=epsilon,
        zero_centered_norm=True,
        output_gate="feature",
        use_gate_bias=config.flag("attention_bias", False),
    )
    return replace(
        branch,
        renames=dict.fromkeys(("q_proj", "gate_proj"), "q_proj"),
        interleaved={"q_proj": config.size("num_attention_heads")},
    )
