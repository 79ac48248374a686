"""Reads a config's RoPE, in the keys of either `transformers` 4 or 5."""

import math
from dataclasses import replace

import numpy as np

from jax_ssm import Rope
from jax_ssm.models._checkpoint.config import Config

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_INHERITED = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")  # from the top of the config


def read_rope(
    config: Config, head_dim: int, *, rotated: float | None = 1.0, base: float = 10000.0, layer_type: str | None = None
) -> Rope:
    """`rotated` is the share of each head that the family turns, or None if the config says. `base` is the default.

    With `layer_type`, the config has a RoPE for each type of layer.
    """
    config.choice("rope_interleaved", False)
    rope = _settings(config, layer_type)
    kind = rope.choice(rope.either("rope_type", "type"), "default", "linear", "llama3", "yarn", "proportional")
    base = rope.positive("rope_theta", base)
    if kind == "proportional":
        return _proportional(rope, head_dim, base, rotated or 1.0)
    dim = _rotated_features(rope, head_dim, rotated)
    if kind == "default":
        return Rope(dim, base=base)
    if kind == "yarn":
        return _yarn(rope, dim, base)
    kept = np.zeros(())
    if kind == "llama3":
        turns = _frequencies(dim, base) * _original_context(rope) / (2 * np.pi)
        kept = np.interp(turns, [rope.positive("low_freq_factor"), rope.positive("high_freq_factor")], [0, 1])
    return Rope(dim, frequencies=_slowed(dim, base, rope.positive("factor"), kept))


def has_null_base(config: Config) -> bool:
    """Whether `rope_theta` is null, and not merely absent."""
    return {**config.values, **config.section(_section_key(config)).values}.get("rope_theta", 1) is None


def _section_key(config: Config) -> str:
    return "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"


def _settings(config: Config, layer_type: str | None) -> Config:
    """The RoPE's own keys, merged with those at the top of the config as `transformers` merges them."""
    key = _section_key(config)
    section, overruling = config.section(key), {_ORIGINAL_CONTEXT: config.values.get(_ORIGINAL_CONTEXT)}
    if layer_type is not None:
        if not section.has(layer_type):
            config.fail(key, f"must have an entry for {layer_type}")
        section, overruling = section.section(layer_type), {}
        section.choice("truncate", True)  # transformers does not read it here
    elif any(isinstance(value, dict) for value in section.values.values()):
        config.fail(key, "this family has one RoPE for all its layers")
    elif section.values.get("truncate", True) is None:
        overruling["truncate"] = False  # as transformers reads this null
    sources = {name: config.values.get(name) for name in _INHERITED}, section.values, overruling
    return replace(config, values={name: x for values in sources for name, x in values.items() if x is not None})


def _rotated_features(rope: Config, head_dim: int, rotated: float | None) -> int:
    key = "partial_rotary_factor"
    if rotated is not None:
        return int(head_dim * rope.choice(key, rotated))
    dim = int(head_dim * rope.positive(key, 1.0))
    if dim not in range(2, head_dim + 1, 2):
        rope.fail(key, f"must select an even number of a head's {head_dim} features")
    return dim


def _original_context(rope: Config) -> float:
    return rope.positive(rope.either(_ORIGINAL_CONTEXT, "max_position_embeddings"))


def _frequencies(dim: int, base: float) -> np.ndarray:
    return base ** -(np.arange(0, dim, 2) / dim)


def _slowed(dim: int, base: float, factor: float, kept: np.ndarray) -> np.ndarray:
    """The frequencies divided by `factor`, except for the share `kept` of each."""
    return (_frequencies(dim, base) * (kept + (1 - kept) / factor)).astype(np.float32)


def _proportional(rope: Config, head_dim: int, base: float, rotated: float) -> Rope:
    """The frequencies of a whole head, of which only the fastest turn."""
    share = rope.positive("partial_rotary_factor", rotated)
    if share > 1:
        rope.fail("partial_rotary_factor", "must be at most 1")
    frequencies = _slowed(head_dim, base, rope.positive("factor", 1.0), np.zeros(()))
    frequencies[int(share * head_dim // 2) :] = 0
    return Rope(head_dim, frequencies=frequencies)


def _yarn(rope: Config, dim: int, base: float) -> Rope:
    """YaRN (Peng and others, 2023) slows the pairs that turn few times in the original context, and scales scores."""
    context = _original_context(rope)
    factor = rope.positive("factor") if rope.has("factor") else rope.positive("max_position_embeddings") / context
    if base <= 1:
        rope.fail("rope_theta", "must be above 1 for YaRN")

    def pair_that_turns(key: str, default: float) -> float:
        turns = rope.positive(key) if rope.values.get(key) else default
        return dim / 2 * math.log(context / (2 * math.pi * turns), base)

    first, last = pair_that_turns("beta_fast", 32.0), pair_that_turns("beta_slow", 1.0)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    kept = 1 - np.clip((np.arange(dim // 2) - first) / (last - first or 1e-3), 0, 1)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    weights = rope.number("mscale", 0.0), rope.number("mscale_all_dim", 0.0)
    scale = magnitude(weights[0]) / magnitude(weights[1]) if all(weights) else magnitude(1)
    return Rope(dim, frequencies=_slowed(dim, base, factor, kept), scale=rope.positive("attention_factor", scale))
