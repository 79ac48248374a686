"""Maps each family's config onto an `Architecture`. The defaults of absent keys are those of `transformers`."""

from collections.abc import Callable

from jax_ssm.models._architecture import Architecture
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import bamba, falcon_h1, granite, llama, mamba, mamba2, nemotron_h

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "bamba": bamba.describe,
    "falcon_h1": falcon_h1.describe,
    "falcon_mamba": mamba.describe,
    "granitemoehybrid": granite.describe,
    "llama": llama.describe,
    "mamba": mamba.describe,
    "mamba2": mamba2.describe,
    "nemotron_h": nemotron_h.describe,
}


def describe(config: Config) -> Architecture:
    if not config.has("model_type"):
        config.check.fail(f"the config has no model_type. Add it: one of {', '.join(FAMILIES)}.")
    family = FAMILIES[config.choice("model_type", *FAMILIES)]
    for key in ("quantization_config", "quantization"):
        if config.has(key):
            config.check.fail(f"the config has a {key}, but quantised weights are not supported. Use the originals.")
    return family(config)
