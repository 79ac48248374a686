"""A tiny config of each family, with every option that changes the result set away from its default."""

import jax
import numpy as np
from flax import nnx

from jax_ssm import models
from jax_ssm.nn._experts_router import SelectionBias
from tests.support.layers import randomized

VOCABULARY = 40

_SHARED = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2}
_MAMBA = {"state_size": 4, "conv_kernel": 3, "use_bias": True, "layer_norm_epsilon": 1e-2}
_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 24}
_HYBRID = _ATTENTION | {
    "mamba_n_heads": 4,
    "mamba_d_head": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 4,
    "mamba_chunk_size": 8,
    "rms_norm_eps": 1e-2,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_QWEN = _ATTENTION | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_DELTA = _ATTENTION | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 3,
    "attention_bias": True,
    "rms_norm_eps": 1e-2,
}
_MROPE = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_FALCON_H1 = _HYBRID | {
    "model_type": "falcon_h1",
    "num_hidden_layers": 1,
    "head_dim": 16,
    "mamba_n_heads": 2,
    "mamba_d_ssm": 16,
    "embedding_multiplier": 1.7,
    "lm_head_multiplier": 0.6,
    "key_multiplier": 0.7,
    "attention_in_multiplier": 1.2,
    "attention_out_multiplier": 0.8,
    "ssm_in_multiplier": 0.9,
    "ssm_out_multiplier": 1.3,
    "ssm_multipliers": [0.5, 0.75, 1.25, 1.5, 1.1],
    "mlp_multipliers": [0.65, 1.4],
    "rope_theta": 100_000_000_000,
}
_OWN = {
    "mamba": _MAMBA | {"time_step_rank": 3},
    "falcon_mamba": _MAMBA | {"mixer_rms_eps": 1e-1, "tie_word_embeddings": False, "use_conv_bias": False},
    "mamba2": _MAMBA | {"num_heads": 4, "head_dim": 8, "n_groups": 2, "time_step_limit": [0.3, 1.2], "chunk_size": 8},
    "bamba": _HYBRID | {"attn_layer_indices": [1], "mamba_proj_bias": True, "mlp_bias": True, "rope_theta": 50.0},
    "falcon_h1": _FALCON_H1 | {"mamba_rms_norm": True, "mamba_norm_before_gate": True, "projectors_bias": True},
    "falcon_h1 without a norm": _FALCON_H1 | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "granitemoehybrid": _HYBRID
    | {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 32,
        "position_embedding_type": "nope",
        "embedding_multiplier": 3,
        "logits_scaling": 2,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.2,
        "tie_word_embeddings": True,
    },
    "nemotron_h": _ATTENTION
    | {
        "num_hidden_layers": 3,
        "hybrid_override_pattern": "M*-",
        "head_dim": 16,
        "mamba_num_heads": 6,
        "mamba_head_dim": 8,
        "ssm_state_size": 4,
        "n_groups": 2,
        "chunk_size": 8,
    },
    "llama": _ATTENTION
    | {
        "attention_bias": True,
        "rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 128},
        "rope_theta": 500.0,
    },
    "mistral": _ATTENTION | {"sliding_window": 5, "head_dim": 16, "rms_norm_eps": 1e-2},
    "qwen2": _QWEN | {"rope_scaling": _YARN, "rope_theta": 100.0},
    "qwen3": _QWEN | {"head_dim": 16, "rms_norm_eps": 1e-2, "attention_bias": True, "tie_word_embeddings": True},
    "qwen3_5_text": _DELTA
    | {
        "full_attention_interval": 2,
        "head_dim": 16,
        "rope_parameters": _MROPE | {"rope_theta": 50.0, "partial_rotary_factor": 0.5},
    },
    "olmo_hybrid": _DELTA | {"rope_parameters": {"rope_theta": 50.0}, "pad_token_id": 0, "eos_token_id": 2},
    "jamba": _ATTENTION
    | {
        "num_experts": 1,
        "num_experts_per_tok": 1,
        "attn_layer_period": 2,
        "attn_layer_offset": 0,
        "mamba_d_state": 4,
        "mamba_d_conv": 3,
        "mamba_dt_rank": 3,
        "mamba_proj_bias": True,
        "rms_norm_eps": 1e-2,
        "use_mamba_kernels": False,
    },
    "lfm2": _ATTENTION
    | {
        "full_attn_idxs": [1],
        "conv_bias": True,
        "block_ff_dim": 40,
        "block_ffn_dim_multiplier": 1.3,
        "block_multiple_of": 8,
        "norm_eps": 1e-2,
    },
    "lfm3": _ATTENTION
    | {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "sliding_attention", "full_attention"],
        "head_dim": 16,
        "sliding_window": 5,
        "attention_bias": True,
        "norm_eps": 1e-2,
        "pad_token_id": 0,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
            "full_attention": {"rope_type": "proportional", "rope_theta": 70.0, "partial_rotary_factor": 0.4},
        },
    },
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_QWEN_EXPERTS = _OWN["qwen3_5_text"] | _EXPERTS | {"shared_expert_intermediate_size": 20}
_NEMOTRON_EXPERTS = _OWN["nemotron_h"] | {
    "model_type": "nemotron_h",
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 12,
    "moe_shared_expert_intermediate_size": 20,
    "routed_scaling_factor": 2.5,
}
# Those that share their mixers with a family above have few of them, since each costs seconds to compile.
_WITH_EXPERTS = {
    "qwen3_5_moe_text": _QWEN_EXPERTS,
    "qwen3_next": _QWEN_EXPERTS
    | {"rope_parameters": {"rope_theta": 50.0}, "decoder_sparse_step": 2, "norm_topk_prob": False},
    "lfm2_moe": _ATTENTION
    | _EXPERTS
    | {
        "layer_types": ["full_attention", "conv"],
        "num_dense_layers": 1,
        "routed_scaling_factor": 1.5,
        "norm_eps": 1e-2,
    },
    "nemotron_h with experts": _NEMOTRON_EXPERTS
    | {"num_hidden_layers": 2, "hybrid_override_pattern": "EE", "n_group": 4, "topk_group": 2},
    "nemotron_h with latent experts": _NEMOTRON_EXPERTS
    | {"hybrid_override_pattern": "ME-", "moe_latent_size": 8, "mlp_bias": True, "norm_topk_prob": False},
    "granitemoehybrid with experts": _OWN["granitemoehybrid"]
    | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention"] * 2,
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
    },
    "jamba with experts": _OWN["jamba"]
    | {
        "model_type": "jamba",
        "attn_layer_period": 1,
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "expert_layer_offset": 0,
    },
}
WITH_EXPERTS = list(_WITH_EXPERTS)
CONFIGS = {name: {"model_type": name} | _SHARED | own for name, own in (_OWN | _WITH_EXPERTS).items()}


def for_the_fused_step(family):
    """Changes that let experts decode in one custom call, which takes multiples of 8 and no biases."""
    changes = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 16)
    changes |= dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 32)
    changes |= {"moe_intermediate_size": 24, "mlp_bias": False}
    return {key: value for key, value in changes.items() if key in CONFIGS[family]}


def random_model(family, changes=None, **options):
    def build():
        return models.CausalLM(CONFIGS[family] | (changes or {}), **options, rngs=nnx.Rngs(0))

    model = randomized(build)
    derived = nnx.Not((nnx.Param, SelectionBias))  # such as RoPE's frequencies, which must be those of the config
    if nnx.state(model, derived):
        nnx.update(model, jax.jit(lambda: nnx.state(build(), derived))())
    return model


def random_tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=shape, dtype=np.int32)
