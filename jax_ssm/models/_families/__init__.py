"""Maps each family's config onto an `Architecture`. The defaults of absent keys are those of `transformers`."""

from collections.abc import Callable

from jax_ssm.models._architecture import Architecture
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import (
    bamba,
    falcon_h1,
    granite,
    jamba,
    lfm2,
    lfm3,
    llama,
    mamba,
    mamba2,
    mistral,
    nemotron_h,
    qwen2,
    qwen3,
)

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "bamba": bamba.describe,
    "falcon_h1": falcon_h1.describe,
    "falcon_mamba": mamba.describe,
    "granitemoehybrid": granite.describe,
    "jamba": jamba.describe,
    "lfm2": lfm2.describe,
    "lfm3": lfm3.describe,
    "llama": llama.describe,
    "mamba": mamba.describe,
    "mamba2": mamba2.describe,
    "mistral": mistral.describe,
    "nemotron_h": nemotron_h.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
}


def describe(config: Config) -> Architecture:
    if not config.has("model_type"):
        config.check.fail(f"the config has no model_type. Add it: one of {', '.join(FAMILIES)}.")
    family = FAMILIES[config.choice("model_type", *FAMILIES)]
    for key in ("quantization_config", "quantization"):
        if config.has(key):
            config.check.fail(f"the config has a {key}, but quantised weights are not supported. Use the originals.")
    if config.values.get("per_layer_config"):
        config.fail("per_layer_config", "jax_ssm does not support settings for single layers")
    return family(config)
