"""Mamba, and FalconMamba, which normalises `dt`, `B` and `C`."""

from functools import partial

from jax_ssm import nn
from jax_ssm.models._architecture import Architecture, Branch, Names
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts

NAMES = Names(
    embed="backbone.embeddings",
    final_norm="backbone.norm_f",
    layers="backbone.layers",
    aliases={r"^backbone\.embedding\.": "backbone.embeddings."},
)


def describe(config: Config) -> Architecture:
    config.choice("hidden_act", *parts.SILU)
    width, depth = config.size("hidden_size"), config.depth("num_hidden_layers")
    # Some published configs have an `expand` that disagrees with this key, and this one is right.
    channels = config.size("intermediate_size") if config.has("intermediate_size") else config.size("expand", 2) * width
    mamba = partial(
        nn.Mamba,
        state_size=config.size("state_size", 16),
        conv_width=config.size("conv_kernel", 4),
        expand=channels / width,
        dt_rank=config.size("time_step_rank") if config.has("time_step_rank") else None,
        use_bias=config.flag("use_bias", False),
        use_conv_bias=config.flag("use_conv_bias", True),
        use_norms=config.values["model_type"] == "falcon_mamba",
        epsilon=config.nonnegative("mixer_rms_eps", 1e-6),
        **parts.mamba_initialization(config, depth, out_by_fan_in=True),
    )
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=width,
        layers=[[parts.mixer_stage(Branch("mamba", "mixer", mamba), norm="norm")]] * depth,
        epsilon=config.nonnegative("layer_norm_epsilon", 1e-5),
        tied=config.flag("tie_word_embeddings", True),
        names=NAMES,
    )
