"""Qwen3.5: Gated DeltaNet or gated attention, and then an MLP or experts. Its norms multiply by `1 + w`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jax_ssm import nn
from jax_ssm.models._architecture import Architecture, Branch, Names
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._checkpoint.index import WEIGHTS_KEY
from jax_ssm.models._families import parts
from jax_ssm.models._families.rope import read_rope

NAMES = Names(aliases={r"^model\.language_model\.": "model."}, unread=("model.visual.", "mtp."), stacked=True)

DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
}
MOE_DEFAULTS = DEFAULTS | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
DELTA_NAMES = {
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
    kind = config.values["model_type"]
    model = "Qwen3_5MoeForCausalLM" if kind == "qwen3_5_moe" else "Qwen3_5ForCausalLM"
    return {**text.values, **outer, "model_type": f"{kind}_text", "architectures": [model]}


def describe(config: Config) -> Architecture:
    config = replace(config, values={**DEFAULTS, **config.values})
    mlp = parts.gated_mlp(config, config.size("intermediate_size"), use_bias=False)
    return hybrid(config, gated_delta_net(config), [mlp] * config.depth("num_hidden_layers"), NAMES)


def describe_moe(config: Config) -> Architecture:
    config = replace(config, values={**MOE_DEFAULTS, **config.values})
    mlp = experts(config, config.size("num_experts", 256), top_k=8)
    return hybrid(config, gated_delta_net(config), [mlp] * config.depth("num_hidden_layers"), NAMES)


def hybrid(config: Config, delta: Branch, mlps: Sequence[Branch], names: Names) -> Architecture:
    """A layer for each of `mlps`."""
    attention, depth = _attention(config), len(mlps)
    if config.has("layer_types"):
        mixers = config.kinds("layer_types", {"linear_attention": delta, "full_attention": attention}, depth=depth)
    else:
        interval = config.size("full_attention_interval", 4)
        mixers = [delta if (i + 1) % interval else attention for i in range(depth)]
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[[parts.mixer_stage(mixer), parts.mlp_stage(mlp)] for mixer, mlp in zip(mixers, mlps, strict=True)],
        epsilon=_epsilon(config),
        tied=config.flag("tie_word_embeddings", False),
        names=names,
        zero_centered_norms=True,
    )


def experts(config: Config, count: int, *, top_k: int, normalize: bool = True) -> Branch:
    config.choice("hidden_act", *parts.SILU)
    return parts.experts(
        config,
        count,
        top_k=top_k,
        hidden_features=config.size("moe_intermediate_size", 512),
        shared_features=config.size("shared_expert_intermediate_size", 512),
        shared_gate=True,
        normalize=normalize,
    )


def gated_delta_net(config: Config) -> Branch:
    config.choice("output_gate_type", *parts.SILU)
    build = partial(
        nn.GatedDeltaNet,
        **parts.delta_heads(config, 32, 16),
        head_dim=config.size("linear_value_head_dim", 128),
        key_dim=config.size("linear_key_head_dim", 128),
        conv_width=config.size("linear_conv_kernel_dim", 4),
        epsilon=_epsilon(config),
    )
    return Branch("delta", "linear_attn", build, DELTA_NAMES)


def _epsilon(config: Config) -> float:
    return config.nonnegative("rms_norm_eps", 1e-6)


def _attention(config: Config) -> Branch:
    """`mrope_section` shares the frequencies among an image's axes. In text those have one position, so it is moot."""
    config.choice("attn_output_gate", True)
    branch = parts.attention(
        config,
        kv_heads=None,
        rope=read_rope(config, parts.head_dim(config), rotated=None),
        qk_norm="head",
        epsilon=_epsilon(config),
        zero_centered_norm=True,
        output_gate="feature",
        use_gate_bias=config.flag("attention_bias", False),
    )
    return replace(
        branch,
        renames=dict.fromkeys(("q_proj", "gate_proj"), "q_proj"),
        interleaved={"q_proj": config.size("num_attention_heads")},
    )
