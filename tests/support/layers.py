"""Modules with random parameters, made without compiling anything."""

import jax
import numpy as np
from flax import nnx


def randomized(build, seed=0):
    """The module that `build` makes, with no parameter left at 0 or 1, so that each one's use shows."""
    rng = np.random.default_rng(seed)

    def draw(like):
        values = rng.standard_normal(like.shape)
        scaled = values * like.shape[0] ** -0.5 if like.ndim > 1 else 0.5 + values / 4
        return jax.device_put(scaled.astype(like.dtype))

    return jax.tree.map(draw, nnx.eval_shape(build))
