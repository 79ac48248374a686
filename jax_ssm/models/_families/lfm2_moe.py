"""LFM2 with experts in all but its first layers. Their router is a sigmoid with a selection bias."""

from dataclasses import replace

from jax_ssm.models._architecture import Architecture
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import lfm2, parts

_NAMES = replace(lfm2.NAMES, matrices={"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}, unread=("mtp.",))


def describe(config: Config) -> Architecture:
    if not config.has("layer_types"):
        config.check.fail("the config has no layer_types. Add it: conv or full_attention for each layer.")
    experts = parts.experts(
        config,
        config.size("num_experts", 32),
        top_k=4,
        stored_as="feed_forward",
        hidden_features=config.size("moe_intermediate_size", 1792),
        router="sigmoid",
        normalize=config.flag("norm_topk_prob", True),
        epsilon=1e-6,
        routed_scale=config.number("routed_scaling_factor", 1.0),
        selection_bias=config.flag("use_expert_bias", True),
    )
    experts = replace(experts, renames={"gate.e_score_correction_bias": "expert_bias"})
    dense, first = lfm2.feed_forward(config.size("intermediate_size", 7168)), config.count("num_dense_layers", 2)
    mlps = [dense if i < first else experts for i in range(config.depth("num_hidden_layers"))]
    return lfm2.hybrid(config, mlps, _NAMES)
