"""Reads a config's RoPE, in the keys of either `transformers` 4 or 5."""

from dataclasses import replace

import numpy as np

from jax_ssm import Rope
from jax_ssm.models._checkpoint.config import Config


def read_rope(config: Config, head_dim: int, rotated: float) -> Rope:
    config.choice("rope_interleaved", False)
    section = config.section(config.either("rope_scaling", "rope_parameters"))
    rope = replace(config, values={**config.values, **section.values})
    kind = section.choice(section.either("rope_type", "type"), "default", "linear", "llama3")
    dim = int(head_dim * rope.choice("partial_rotary_factor", rotated))
    base = rope.positive("rope_theta", 10000.0)
    if kind == "default":
        return Rope(dim, base=base)

    frequencies = base ** -(np.arange(0, dim, 2) / dim)
    kept = np.zeros(())  # the share of each frequency that is not slowed
    if kind == "llama3":
        context = rope.positive(rope.either("original_max_position_embeddings", "max_position_embeddings"))
        turns = frequencies * context / (2 * np.pi)
        kept = np.interp(turns, [rope.positive("low_freq_factor"), rope.positive("high_freq_factor")], [0, 1])
    return Rope(dim, frequencies=(frequencies * (kept + (1 - kept) / rope.positive("factor"))).astype(np.float32))
