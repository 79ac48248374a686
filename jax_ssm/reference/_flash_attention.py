"""Attention over whole sequences."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
) -> Array:
    """The mathematics of `jax_ssm.attention`."""
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    (b, t, h, p), dtype = q.shape, q.dtype
    token = jnp.arange(t, dtype=jnp.int32)[None]
    ids = jnp.zeros((b, t), jnp.int32) if segment_ids is None else jnp.asarray(segment_ids)
    if lengths is not None:
        ids = jnp.where(token < jnp.asarray(lengths, jnp.int32)[:, None], ids, -1)
    if offsets is not None:
        borders = lax.cummax(jnp.asarray(offsets, jnp.int32))[:, None]
        ids = jnp.where(token < borders[-1:], (borders <= token).sum(0, keepdims=True) - 1, -1)

    def step(before: tuple[Array, Array], own: Array) -> tuple[tuple[Array, Array], Array]:
        last, segment = before
        segment += ((own >= 0) & (own != last)).astype(jnp.int32)
        return (jnp.where(own >= 0, own, last), segment), segment

    segment = lax.scan(step, (jnp.full(b, -1, ids.dtype), jnp.zeros(b, jnp.int32)), ids.T)[1].T
    real = ids >= 0
    index = jnp.cumsum(real, axis=1, dtype=jnp.int32)
    distance = index[:, :, None] - index[:, None]
    seen = real[:, :, None] & real[:, None] & (segment[:, :, None] == segment[:, None])
    seen &= (distance >= 0) | (not causal)
    seen &= abs(distance) < (t if window is None else min(window, t))

    wide = jnp.float64 if dtype == jnp.float64 else jnp.float32
    q, k, v = (jnp.where(real[..., None, None], x, 0).astype(wide) for x in (q, k, v))
    k, v = (x.repeat(h // x.shape[2], axis=2) for x in (k, v))
    scores = (p**-0.5 if scale is None else scale) * jnp.einsum("bihp,bjhp->bhij", q, k, precision="highest")
    weights = jax.nn.softmax(scores, where=seen[:, None])
    return jnp.einsum("bhij,bjhp->bihp", weights, v, precision="highest").astype(dtype)
