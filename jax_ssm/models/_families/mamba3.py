"""Mamba-3, in its authors' own format, since `transformers` has none.

A model's config has their keys, and two differences: it has a `model_type`, and its `vocab_size` includes the padding.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from flax import nnx

from jax_ssm import nn
from jax_ssm.models._architecture import Architecture, Branch, Names
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._families import parts
from jax_ssm.nn._initializers import fan_in_uniform
from jax_ssm.nn._mlp import MLP

_NAMES = Names(embed="backbone.embedding", final_norm="backbone.norm_f", layers="backbone.layers")
_MLP_NAMES = {"up_proj": "fc1", "gate_proj": "fc1", "down_proj": "fc2"}
_MLP_MULTIPLE = 128
_IGNORED = ("chunk_size", "dropout", "fuse_pregate_headwise_norm")  # these do not change the authors' results
_READ = ("d_state", "expand", "headdim", "ngroups", "rope_fraction", "A_floor", "is_mimo", "mimo_rank")
_INITIALISATION = ("dt_min", "dt_max", "dt_init_floor")
_FIXED = {"layer": "Mamba3", "is_outproj_norm": False}


def describe(config: Config) -> Architecture:
    for key, value in {"rms_norm": True, "attn_layer_idx": []}.items():
        config.choice(key, value)
    depth, hidden = config.depth("n_layer"), config.size("d_intermediate") if config.count("d_intermediate", 0) else 0
    for key in sorted(config.values.keys() & {*_READ, *_INITIALISATION, *_FIXED}):
        config.check.fail(f"the config has {key} at its top level. Move it into ssm_cfg.")
    if config.has("tie_word_embeddings"):
        config.check.fail("the config has tie_word_embeddings. For Mamba-3, rename it to tie_embeddings.")
    outward = fan_in_uniform((depth * (2 if hidden else 1)) ** -0.5)
    stages = [parts.mixer_stage(_mixer(config.section("ssm_cfg"), config.size("d_model"), outward), norm="norm")]
    if hidden:
        hidden = math.ceil(hidden / _MLP_MULTIPLE) * _MLP_MULTIPLE
        mlp = partial(MLP, hidden_features=hidden, gated=True, out_kernel_init=outward)
        stages.append(parts.mlp_stage(Branch("mlp", "mlp", mlp, renames=_MLP_NAMES), norm="norm2"))
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("d_model"),
        layers=[stages] * depth,
        epsilon=1e-5,
        tied=config.flag("tie_embeddings", True),
        names=_NAMES,
    )


def as_stored(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model's config as the authors' code reads it. That code refuses a key that it does not know."""
    stored = {key: value for key, value in config.items() if value is not None and key not in ("model_type", "dtype")}
    if stored["vocab_size"] % stored.get("pad_vocab_size_multiple", 8):
        stored["pad_vocab_size_multiple"] = 1
    return stored | {"ssm_cfg": stored.get("ssm_cfg", {}) | {"layer": "Mamba3"}}


def _mixer(ssm: Config, width: int, out_kernel_init: nnx.Initializer) -> Branch:
    for key in ssm.values.keys() - {*_IGNORED, *_READ, *_INITIALISATION, *_FIXED}:
        ssm.check.fail(
            f"the config's ssm_cfg has the unknown key {key}. It may have {', '.join(_READ + _INITIALISATION)}."
        )
    for key, value in _FIXED.items():
        ssm.choice(key, value)
    n, p, g, expand = (ssm.size(*each) for each in (("d_state", 128), ("headdim", 64), ("ngroups", 1), ("expand", 2)))
    fraction = ssm.choice("rope_fraction", 0.5, 1.0)
    if n % 2 or n * fraction < 2:
        ssm.fail("d_state", f"must be even, and at least {2 / fraction:g}")
    if expand * width % p:
        ssm.check.fail(f"the config's headdim is {p}, but must divide expand * d_model = {expand * width}.")
    if (heads := expand * width // p) % g:
        ssm.fail("ngroups", f"must divide the {heads} heads")
    rank = ssm.size("mimo_rank", 4) if ssm.flag("is_mimo", False) else 1
    if ssm.flag("is_mimo", False) and rank == 1:
        ssm.fail("mimo_rank", "must be at least 2 with is_mimo")
    floor = ssm.positive("dt_init_floor", 1e-4)
    low, high = (max(ssm.positive(key, default), floor) for key, default in (("dt_min", 1e-3), ("dt_max", 1e-1)))
    if low > high:
        ssm.check.fail(f"the config's dt_min is {low}, but must be at most its dt_max, {high}.")
    build = partial(
        nn.Mamba3,
        state_size=n,
        head_dim=p,
        num_groups=g,
        expand=expand,
        rank=rank,
        rope_fraction=fraction,
        min_rate=ssm.nonnegative("A_floor", 1e-4),
        dt_init_range=(low, high),
        out_kernel_init=out_kernel_init,
    )
    return Branch("mamba", "mixer", build)
