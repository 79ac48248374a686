"""Modules with random parameters, made without compiling anything."""

import jax
import numpy as np
from flax import nnx


def randomized(build, seed=0):
    """The module that `build` makes, with no parameter left at 0 or 1, so that each one's use shows."""
    rng = np.random.default_rng(seed)

    def draw(path, like):
        name = jax.tree_util.keystr(path)
        mean = 0 if like.ndim > 1 or "bias" in name else 0.75
        deviation = like.shape[0] ** -0.5 if "kernel" in name else 0.5 if like.ndim > 1 else 0.2
        return jax.device_put(rng.normal(mean, deviation, like.shape).astype(like.dtype))

    return jax.tree.map_with_path(draw, nnx.eval_shape(build))


def randomize_adapters(model):
    """Gives each adapter an update that shows, and keeps its sharding."""
    rng = np.random.default_rng(1)

    def draw(like):
        return jax.device_put(rng.normal(0, 0.3, like.shape).astype(like.dtype), like.sharding)

    nnx.update(model, jax.tree.map(draw, nnx.state(model, nnx.LoRAParam)))
