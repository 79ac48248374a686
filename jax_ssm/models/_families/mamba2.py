"""Mamba-2, and Codestral Mamba, which has groups."""

from functools import partial

from jax_ssm import nn
from jax_ssm.models._architecture import Architecture, Branch
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts
from jax_ssm.models._families.mamba import NAMES


def describe(config: Config) -> Architecture:
    config.choice("hidden_act", *parts.SILU)
    epsilon, depth = config.nonnegative("layer_norm_epsilon", 1e-5), config.depth("num_hidden_layers")
    mamba = partial(
        nn.Mamba2,
        num_heads=config.size("num_heads", 128),
        head_dim=config.size("head_dim", 64),
        state_size=config.size("state_size", 128),
        num_groups=config.size("n_groups", 8),
        conv_width=config.size("conv_kernel", 4),
        dt_limit=parts.dt_limit(config, "time_step_limit"),
        epsilon=epsilon,
        use_bias=config.flag("use_bias", False),
        use_conv_bias=config.flag("use_conv_bias", True),
        **parts.mamba_initialization(config, depth, out_by_fan_in=True),
    )
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=[[parts.mixer_stage(Branch("mamba", "mixer", mamba), norm="norm")]] * depth,
        epsilon=epsilon,
        tied=config.flag("tie_word_embeddings", False),
        names=NAMES,
    )
