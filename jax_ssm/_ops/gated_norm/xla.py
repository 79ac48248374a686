"""`gated_norm` in `jax.numpy`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import widest


def forward(*, x: Array, z: Array, scale: Array, epsilon: float, norm_before_gate: bool) -> Arrays:
    group_mean = functools.partial(jnp.mean, axis=-1, keepdims=True)
    return {"y": normalize(x, z, scale, group_mean, epsilon, norm_before_gate)}


def with_gradients(*, x: Array, z: Array, scale: Array, seed: Array, **attributes: Any) -> Arrays:
    """`forward`, and the gradients that the cotangent `seed` gives."""
    y, pull = jax.vjp(lambda operands: forward(**operands, **attributes)["y"], {"x": x, "z": z, "scale": scale})
    return {"y": y} | {f"{name}_gradient": gradient for name, gradient in pull(seed)[0].items()}


def normalize(
    x: Array, z: Array, scale: Array, group_mean: Callable[[Array], Array], epsilon: float, norm_before_gate: bool
) -> Array:
    """`group_mean` gives each feature the mean over its group."""
    dtype = widest(jnp.float32, x, z, scale)
    gate = jax.nn.silu(z.astype(dtype))
    values = x.astype(dtype) if norm_before_gate else x.astype(dtype) * gate
    y = values * lax.rsqrt(group_mean(values * values) + epsilon) * lax.broadcast_to_rank(scale.astype(dtype), x.ndim)
    return (y * gate if norm_before_gate else y).astype(x.dtype)
