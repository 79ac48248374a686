"""Maps each family's config onto an `Architecture`. The defaults of absent keys are those of `transformers`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jax_ssm.models._architecture import Architecture
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import (
    bamba,
    falcon_h1,
    granite,
    jamba,
    lfm2,
    lfm2_moe,
    lfm3,
    llama,
    mamba,
    mamba2,
    mamba3,
    mistral,
    nemotron_h,
    olmo_hybrid,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_next,
)

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "bamba": bamba.describe,
    "falcon_h1": falcon_h1.describe,
    "falcon_mamba": mamba.describe,
    "granitemoehybrid": granite.describe,
    "jamba": jamba.describe,
    "lfm2": lfm2.describe,
    "lfm2_moe": lfm2_moe.describe,
    "lfm3": lfm3.describe,
    "llama": llama.describe,
    "mamba": mamba.describe,
    "mamba2": mamba2.describe,
    "mamba3": mamba3.describe,
    "mistral": mistral.describe,
    "nemotron_h": nemotron_h.describe,
    "olmo_hybrid": olmo_hybrid.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_5": qwen3_5.describe,
    "qwen3_5_moe": qwen3_5.describe_moe,
    "qwen3_5_moe_text": qwen3_5.describe_moe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_next": qwen3_next.describe,
}


def language_model(config: Config) -> dict[str, Any]:
    """The config's values or, if it is multimodal, those of a text-only checkpoint of its language model."""
    is_multimodal = config.values.get("model_type") in ("qwen3_5", "qwen3_5_moe")
    return qwen3_5.text_only(config) if is_multimodal else dict(config.values)


def as_stored(config: dict[str, Any]) -> dict[str, Any]:
    """The config as `save` writes it."""
    return mamba3.as_stored(config) if config["model_type"] == "mamba3" else config


def describe(config: Config) -> Architecture:
    config = replace(config, values=language_model(config))
    if not config.has("model_type"):
        config.check.fail(f"the config has no model_type. Add it: one of {', '.join(FAMILIES)}.")
    family = FAMILIES[config.choice("model_type", *FAMILIES)]
    for key in ("quantization_config", "quantization"):
        if config.has(key):
            config.check.fail(f"the config has a {key}, but quantised weights are not supported. Use the originals.")
    if config.values.get("per_layer_config"):
        config.fail("per_layer_config", "jax_ssm does not support settings for single layers")
    return family(config)
