"""The branches and stages that several families describe with the same keys."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from jax_ssm import nn
from jax_ssm.models._architecture import Branch, NormName, Stage
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.nn._initializers import fan_in_uniform
from jax_ssm.nn._mlp import MLP

SILU = ("silu", "swish")


def mixer_stage(*branches: Branch, norm: str | None = "input_layernorm", post_norm: str | None = None) -> Stage:
    """The norms are given by their names in a checkpoint."""
    return Stage(_norm("norm", norm), branches, _norm("post_norm", post_norm))


def mlp_stage(branch: Branch, norm: str | None = "post_attention_layernorm", post_norm: str | None = None) -> Stage:
    return Stage(_norm("mlp_norm", norm), [branch], _norm("post_mlp_norm", post_norm))


def _norm(name: str, stored_as: str | None) -> NormName | None:
    return None if stored_as is None else NormName(name, stored_as)


def attention(config: Config, *, kv_heads: int | None, stored_as: str = "self_attn", **options: Any) -> Branch:
    """`kv_heads` is the family's default. `options` are keywords of `nn.Attention`, and overrule the usual keys."""
    if not config.values.get("is_causal", True):  # transformers takes null for false
        config.fail("is_causal", "jax_ssm supports only true")
    heads = options.pop("num_heads", None) or config.size("num_attention_heads", 32)
    usual: dict[str, Any] = {
        "num_heads": heads,
        "num_kv_heads": config.nullable_size("num_key_value_heads", kv_heads) or heads,
        "head_dim": head_dim(config),
        "use_bias": config.flag("attention_bias", False),
    }
    return Branch("attention", stored_as, partial(nn.Attention, **usual | options))


def head_dim(config: Config) -> int:
    return config.size("head_dim", max(1, config.size("hidden_size") // config.size("num_attention_heads", 32)))


def windows(config: Config, window: int | None, by_default: Sequence[bool]) -> list[int | None]:
    """Each layer's window. `by_default` says which layers slide if the config has no `layer_types`."""
    if not config.has("layer_types"):
        return [window if slides else None for slides in by_default]
    kinds = {"full_attention": None} | ({} if window is None else {"sliding_attention": window})
    return config.kinds("layer_types", kinds, depth=len(by_default))


def gated_mlp(config: Config, size: int, *, stored_as: str = "mlp", **options: Any) -> Branch:
    config.choice("hidden_act", *SILU)
    usual: dict[str, Any] = {"hidden_features": size, "gated": True, "use_bias": config.flag("mlp_bias", False)}
    return Branch("mlp", stored_as, partial(MLP, **usual | options))


def experts(config: Config, count: int, *, top_k: int, stored_as: str = "mlp", **options: Any) -> Branch:
    """`count` routed experts. `top_k` is the family's default, and `options` are keywords of `nn.Experts`."""
    groups = options.get("num_groups", 1)
    candidates, top_k = count // groups * options.get("top_groups", groups), config.size("num_experts_per_tok", top_k)
    if top_k > candidates:
        config.check.fail(
            f"the config's num_experts_per_tok is {top_k}, but must be at most the {candidates} experts that a token "
            "can choose from."
        )
    return Branch("mlp", stored_as, partial(nn.Experts, num_experts=count, top_k=top_k, **options))


def hybrid_mamba2(config: Config, epsilon: float, depth: int, channels: int | None = None, **options: Any) -> Branch:
    """From the keys that start with `mamba_`."""
    channels = channels or config.size("mamba_expand", 2) * config.size("hidden_size")
    heads = config.size("mamba_n_heads", 128)
    size = config.size("mamba_d_head", channels // heads)
    if heads * size != channels:
        config.fail("mamba_n_heads", f"heads of {size} features must make up the {channels} channels")
    build = partial(
        nn.Mamba2,
        num_heads=heads,
        head_dim=size,
        state_size=config.size("mamba_d_state", 256),
        num_groups=config.size("mamba_n_groups", 1),
        conv_width=config.size("mamba_d_conv", 4),
        dt_limit=dt_limit(config, "time_step_limit"),
        epsilon=epsilon,
        use_bias=config.flag("mamba_proj_bias", False),
        use_conv_bias=config.flag("mamba_conv_bias", True),
        **mamba_initialization(config, depth),
        **options,
    )
    return Branch("mamba", "mamba", build)


def delta_heads(config: Config, heads: int, key_heads: int) -> dict[str, Any]:
    """`num_heads` and `num_key_heads` for `nn.GatedDeltaNet`. `heads` and `key_heads` are the family's defaults."""
    heads, key_heads = config.size("linear_num_value_heads", heads), config.size("linear_num_key_heads", key_heads)
    if heads % key_heads:
        config.check.fail(
            f"the config's linear_num_key_heads is {key_heads}, but must divide its linear_num_value_heads, {heads}."
        )
    return {"num_heads": heads, "num_key_heads": key_heads}


def dt_limit(config: Config, key: str) -> tuple[float, float] | None:
    low, high = config.numbers(key, (0.0, math.inf))
    return None if (low, high) == (0, math.inf) else (low, high)


def mamba_initialization(config: Config, depth: int, *, out_by_fan_in: bool = False) -> dict[str, Any]:
    """A Mamba layer's keywords. With `out_by_fan_in`, `out_proj` ignores the config's `initializer_range`."""
    floor = config.nonnegative(config.either("mamba_dt_init_floor", "time_step_floor"), 0.0)
    low = config.nonnegative(config.either("mamba_dt_min", "time_step_min"), 1e-3)
    high = config.nonnegative(config.either("mamba_dt_max", "time_step_max"), 1e-1)
    # A log-uniform range cannot reach 0, so that gets the default floor of transformers.
    keywords: dict[str, Any] = {"dt_init_range": tuple(sorted(max(x, floor) or 1e-4 for x in (low, high)))}
    if config.flag("rescale_prenorm_residual", False):
        return keywords | {"out_kernel_init": fan_in_uniform(depth**-0.5)}
    return keywords | {"out_kernel_init": fan_in_uniform() if out_by_fan_in else None}
