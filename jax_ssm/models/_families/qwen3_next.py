"""Qwen3-Next: Qwen3.5 with experts in chosen layers, and with Gated DeltaNet's projections joined by key head."""

from dataclasses import replace

from jax_ssm.models._architecture import Architecture, Branch, Names
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts, qwen3_5

_DEFAULTS = qwen3_5.MOE_DEFAULTS | {"vocab_size": 151936, "intermediate_size": 5632, "num_hidden_layers": 48}
_JOINED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "g_proj"), "in_proj_qkvz"),
    **dict.fromkeys(("b_proj", "a_proj"), "in_proj_ba"),
}
_DELTA_NAMES = _JOINED | {module: name for module, name in qwen3_5.DELTA_NAMES.items() if module not in _JOINED}


def describe(config: Config) -> Architecture:
    config = replace(config, values={**_DEFAULTS, **config.values})
    by_key_head = dict.fromkeys(_JOINED.values(), config.size("linear_num_key_heads", 16))
    delta = replace(qwen3_5.gated_delta_net(config), renames=_DELTA_NAMES, interleaved=by_key_head)
    return qwen3_5.hybrid(config, delta, _mlps(config), Names(unread=("mtp.",)))


def _mlps(config: Config) -> list[Branch]:
    depth = config.depth("num_hidden_layers")
    dense = parts.gated_mlp(config, config.size("intermediate_size"), use_bias=False)
    if not config.count("num_experts", 512):
        return [dense] * depth
    normalize = config.flag("norm_topk_prob", True)
    experts = qwen3_5.experts(config, config.size("num_experts", 512), top_k=10, normalize=normalize)
    step, without = config.size("decoder_sparse_step", 1), config.layer_indices("mlp_only_layers", ())
    return [dense if i in without or (i + 1) % step else experts for i in range(depth)]
