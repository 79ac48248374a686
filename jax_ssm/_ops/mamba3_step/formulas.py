"""The inputs of Mamba-3's mixer, and the formulas around its recurrence. The step and the chunked path share them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jax_ssm._core.dtypes import at_least_float32, widest
from jax_ssm._ops.project.xla import rms_norm


class Tokens(NamedTuple):
    """What the input projections give, before any norm or activation."""

    x: Float[Array, "b t h p"]
    z: Float[Array, "b t h p"]
    B: Float[Array, "b t r g n"]
    C: Float[Array, "b t r g n"]
    dt: Float[Array, "b t h"]
    A: Float[Array, "b t h"]
    trapezoid: Float[Array, "b t h"]
    angle: Float[Array, "b t a"]


class Weights(NamedTuple):
    """The parameters of `nn.Mamba3` that lie between its projections. Rank 1 has none of the last three."""

    dt_bias: Float[Array, " h"]
    D: Float[Array, " h"]
    B_scale: Float[Array, " n"]
    C_scale: Float[Array, " n"]
    B_bias: Float[Array, "h r n"]
    C_bias: Float[Array, "h r n"]
    mimo_x: Float[Array, "h r p"] | None = None
    mimo_z: Float[Array, "h r p"] | None = None
    mimo_out: Float[Array, "h r p"] | None = None


class Steps(NamedTuple):
    """Each token's discretisation, in at least float32.

    Attributes:
      now: The trapezoid rule's weight for the token's own input.
      before: Its weight for the input of the token before.
    """

    dt: Float[Array, "b t h"]
    log_decay: Float[Array, "b t h"]
    now: Float[Array, "b t h"]
    before: Float[Array, "b t h"]
    frequency: Float[Array, "b t a"]


def discretized(tokens: Tokens, weights: Weights, min_rate: float) -> Steps:
    parts = tokens.dt, tokens.A, tokens.trapezoid, tokens.angle, weights.dt_bias
    dt, A, trapezoid, angle, bias = (x.astype(widest(jnp.float32, *parts)) for x in parts)
    dt = jax.nn.softplus(dt + bias[None, None])
    rate = jnp.where(A < 0, 1 / (1 + jnp.abs(A)), 1 + A)
    now, before = (dt * jax.nn.sigmoid(x) for x in (trapezoid, -trapezoid))
    return Steps(dt, -dt * jnp.maximum(rate, min_rate), now, before, jnp.pi * jnp.tanh(angle))


def normalized(tokens: Tokens, weights: Weights, epsilon: float) -> list[Array]:
    """`B` and `C` after their norms, paired, and in the dtype of `x`."""
    dtype = tokens.x.dtype
    return [
        paired(rms_norm(x.astype(at_least_float32(dtype)), scale, epsilon).astype(dtype), x.shape[2])
        for x, scale in ((tokens.B, weights.B_scale), (tokens.C, weights.C_scale))
    ]


def paired(x: Array, rank: int) -> Array:
    """Makes neighbours of the features that rotate together. Above rank 1 the authors pair `j` with `j + n / 2`."""
    return x if rank == 1 else x.reshape(*x.shape[:-1], 2, x.shape[-1] // 2).mT.reshape(x.shape)


def by_rank(x: Array, mimo: Array | None) -> Array:
    """`(..., h, p)` -> `(..., h, r, p)`, in at least float32."""
    x = x[..., None, :].astype(widest(jnp.float32, x, mimo))
    return x if mimo is None else x * lax.broadcast_to_rank(mimo.astype(x.dtype), x.ndim)


def written(previous: Array, weights: Weights) -> Array:
    """What a token writes to the state, `(m, h, p, n)`, from its `x` and `B` in a row of `(m, h, p + r·n)`."""
    h, r, n = weights.B_bias.shape
    x = by_rank(previous[..., : -r * n], weights.mimo_x)
    B = previous[..., -r * n :].reshape(len(previous), h, r, n).astype(x.dtype)
    return (x[..., None] * (B + paired(weights.B_bias, r).astype(x.dtype)[None])[..., None, :]).sum(axis=2)


def gated(y: Array, z: Array, weights: Weights) -> Array:
    """Gates each rank of `(b, t, h, r, p)`, and joins them."""
    gate = jax.nn.silu(by_rank(z, weights.mimo_z))
    if weights.mimo_out is not None:
        gate *= weights.mimo_out.astype(gate.dtype)[None, None]
    return (y.astype(gate.dtype) * gate).sum(axis=3).astype(z.dtype)
