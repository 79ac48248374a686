"""`add_norm` and its derivatives in `jax.numpy`."""

import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays

LEAST_GAIN = 2.0**-60  # as good as zero, yet bfloat16 keeps all the digits of a product with it
COPIES = [f"d_normed{i}" for i in range(5)]  # the tangents of the copies of `normed`


def forward(
    *, x: Array, scale: Array, y: Array | None = None, epsilon: float, offset: float, multiplier: float
) -> Arrays:
    total = x if y is None else x + multiplier * y.astype(x.dtype)
    factor = lax.rsqrt(jnp.mean(total * total, axis=-1) + epsilon)
    return {"total": total, "normed": total * factor[..., None] * _gain(scale, offset, x.ndim), "factor": factor}


def tangent(*, normed: Array, factor: Array, scale: Array, offset: float, multiplier: float, **moving: Array) -> Arrays:
    gain, d_total = _gain(scale, offset, normed.ndim), moving.get("d_x", jnp.zeros(normed.shape, factor.dtype))
    if "d_y" in moving:
        d_total += multiplier * moving["d_y"].astype(factor.dtype)
    unit = normed.astype(factor.dtype) / gain
    along = jnp.mean(unit * d_total, axis=-1)
    d_normed = (d_total - unit * along[..., None]) * factor[..., None] * gain
    if "d_scale" in moving:
        d_normed += unit * lax.broadcast_to_rank(moving["d_scale"].astype(factor.dtype), normed.ndim)
    return {"d_total": d_total, "d_factor": -along * factor * factor} | dict.fromkeys(COPIES, d_normed)


def backward(*, normed: Array, factor: Array, scale: Array, offset: float, multiplier: float, **seeds: Array) -> Arrays:
    gain, normed = _gain(scale, offset, normed.ndim), normed.astype(factor.dtype)
    terms = [seeds[name].astype(factor.dtype) for name in COPIES if name in seeds]
    unit, d_normed = normed / gain, sum(terms, jnp.zeros_like(normed))
    along = ((d_normed * normed).sum(axis=-1) + seeds.get("d_factor", 0) * factor) / normed.shape[-1]
    d_x = seeds.get("d_total", 0) + factor[..., None] * (d_normed * gain - unit * along[..., None])
    return {"d_x": d_x, "d_y": multiplier * d_x, "d_scale": (d_normed * unit).sum(tuple(range(normed.ndim - 1)))}


def _gain(scale: Array, offset: float, rank: int) -> Array:
    gain = scale.astype(jnp.float32) + offset
    return lax.broadcast_to_rank(jnp.where(jnp.abs(gain) < LEAST_GAIN, LEAST_GAIN, gain), rank)
