"""Turns a config of the Mamba authors' own code into one of `transformers`, or for Mamba-3 gives it a `model_type`."""

import math
from typing import Any

from jax_ssm.models._checkpoint.config import Config

_ONLY_INITIALISATION = ("A_init_range", "conv_init", "dt_init", "dt_init_floor", "dt_max", "dt_min", "dt_scale")
_ONLY_SPEED = ("chunk_size", "use_fast_path", "use_mem_eff_path")
_READ = ("layer", "expand", "d_state", "d_conv", "bias", "conv_bias", "dt_rank", "headdim", "ngroups", "dt_limit")
_FIXED = {"rmsnorm": True, "norm_before_gate": False, "D_has_hdim": False, "d_ssm": None}


def modernize(config: Config) -> dict[str, Any]:
    """The config's values, translated if they are in the authors' form."""
    if config.has("model_type") or not config.has("d_model"):
        return dict(config.values)
    ssm, multiple = config.section("ssm_cfg"), config.size("pad_vocab_size_multiple", 8)
    vocabulary = math.ceil(config.size("vocab_size") / multiple) * multiple
    layer = ssm.choice("layer", "Mamba1", "Mamba2", "Mamba3")
    if layer == "Mamba3":
        return {**config.values, "model_type": "mamba3", "vocab_size": vocabulary}
    for key, value in {"rms_norm": True, "d_intermediate": 0, "attn_layer_idx": []}.items():
        config.choice(key, value)
    for key in ssm.values.keys() - {*_ONLY_INITIALISATION, *_ONLY_SPEED, *_READ}:
        ssm.choice(key, _FIXED.get(key))

    width, expand = config.size("d_model"), ssm.size("expand", 2)
    shared = {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": config.depth("n_layer"),
        "expand": expand,
        "conv_kernel": ssm.size("d_conv", 4),
        "use_bias": ssm.flag("bias", False),
        "use_conv_bias": ssm.flag("conv_bias", True),
        "tie_word_embeddings": config.flag("tie_embeddings", True),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),  # as in GPT-NeoX's tokenizer
    }
    if layer == "Mamba1":
        return shared | {
            "model_type": "mamba",
            "architectures": ["MambaForCausalLM"],
            "state_size": ssm.size("d_state", 16),
            "time_step_rank": ssm.size("dt_rank", math.ceil(width / 16)),
        }
    head_dim = ssm.size("headdim", 64)
    return shared | {
        "model_type": "mamba2",
        "architectures": ["Mamba2ForCausalLM"],
        "state_size": ssm.size("d_state", 128),
        "head_dim": head_dim,
        "num_heads": expand * width // head_dim,
        "n_groups": ssm.size("ngroups", 1),
        "time_step_limit": list(ssm.numbers("dt_limit", (0.0, math.inf))),
    }
