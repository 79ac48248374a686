"""The two private ops of Mamba-3 (Lahoti and others, 2026). A pair of features is held as one complex number."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ssm.reference._recurrence import recur, widen


def mamba3_scan(
    x: Any,
    B: Any,
    C: Any,
    *,
    B_bias: Any,
    C_bias: Any,
    D: Any,
    log_decay: Any,
    dt: Any,
    frequency: Any,
    now: Any,
    later: Any,
    **sequence_options: Any,
) -> tuple[Array, Array]:
    """The mathematics of `jax_ssm._ops.mamba3_scan.api.mamba3_scan`."""
    *tokens, B_bias, C_bias, D = widen(x, B, C, log_decay, dt, frequency, now, later, B_bias, C_bias, D)
    (h, _, p), n = tokens[0].shape[2:], B_bias.shape[2]

    def step(S: Array, token: Any) -> tuple[Array, Array]:
        x, B, C, log_decay, dt, frequency, now, later = token
        S = _turned(S * jnp.exp(log_decay)[:, None, None], dt[:, None] * frequency[None])
        written = _outer(x, _by_head(B, h) + B_bias)
        y = _read(S + now[:, None, None] * written, _by_head(C, h) + C_bias) + D[:, None, None] * x
        return S + later[:, None, None] * written, y

    y, state = recur(step, tuple(tokens), jnp.zeros((h, p, n), D.dtype), **sequence_options)
    return y.astype(jnp.asarray(x).dtype), state


def mamba3_step(
    tokens: Any, weights: Any, *, min_rate: float, epsilon: float, conv_state: Any, ssm_state: Any, **options: Any
) -> tuple[Array, Array, Array]:
    """The mathematics of `jax_ssm._ops.mamba3_step.api.mamba3_step`, for any number of tokens."""
    dtype = jnp.asarray(tokens.x).dtype
    *arrays, previous, start = widen(*tokens, *weights, conv_state, ssm_state)
    tokens, weights = type(tokens)(*arrays[: len(tokens)]), type(weights)(*arrays[len(tokens) :])
    (m, h, p, n), r = start.shape, weights.B_bias.shape[1]
    order = jnp.arange(n) if r == 1 else jnp.arange(n).reshape(2, -1).T.ravel()  # makes neighbours of each pair
    B_bias, C_bias = weights.B_bias[..., order], weights.C_bias[..., order]
    mimo_x, mimo_z, mimo_out = (
        jnp.ones((h, 1, p), start.dtype) if w is None else w for w in (weights.mimo_x, weights.mimo_z, weights.mimo_out)
    )

    def normalized(x: Array, scale: Array) -> Array:
        return _by_head((x / jnp.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * scale[None, None])[..., order], h)

    def step(state: Array, token: Any) -> tuple[Array, Array]:
        last_x, last_B, S = jnp.split(state, [p, p + r * n], axis=1)
        B, C = normalized(token.B, weights.B_scale), normalized(token.C, weights.C_scale)
        delta, share = jax.nn.softplus(token.dt + weights.dt_bias), jax.nn.sigmoid(token.trapezoid)
        rate = jnp.maximum(jnp.where(token.A < 0, 1 / (1 + jnp.abs(token.A)), 1 + token.A), min_rate)
        x = token.x[:, None] * mimo_x

        before = _outer(last_x[:, None] * mimo_x, last_B.reshape(h, r, n) + B_bias)
        S = S.reshape(h, p, n) + ((1 - share) * delta)[:, None, None] * before
        S = _turned(S * jnp.exp(-delta * rate)[:, None, None], delta[:, None] * jnp.pi * jnp.tanh(token.angle)[None])
        S = S + (share * delta)[:, None, None] * _outer(x, B + B_bias)
        y = (_read(S, C + C_bias) + weights.D[:, None, None] * x) * jax.nn.silu(token.z[:, None] * mimo_z)
        return jnp.concatenate([token.x, B.reshape(h, -1), S.reshape(h, -1)], axis=1), (y * mimo_out).sum(axis=1)

    state = jnp.concatenate([previous[:, 0], start.reshape(m, h, p * n)], axis=2)
    y, state = recur(step, tokens, jnp.zeros(state.shape[1:], state.dtype), state=state, **options)
    previous, final = jnp.split(state, [p + r * n], axis=2)
    return (
        y.astype(dtype),
        previous[:, None].astype(conv_state.dtype),
        final.reshape(start.shape).astype(ssm_state.dtype),
    )


def _by_head(x: Array, h: int) -> Array:
    """(r, g, n) -> (h, r, n)."""
    return x.swapaxes(0, 1).repeat(h // x.shape[1], axis=0)


def _outer(x: Array, B: Array) -> Array:
    return (x[:, :, :, None] * B[:, :, None]).sum(axis=1)


def _read(S: Array, C: Array) -> Array:
    return (S[:, None] * C[:, :, None]).sum(axis=3)


def _turned(S: Array, angle: Array) -> Array:
    """Multiplies the first pairs of each row of `(h, p, n)` by `exp(−i · angle)`, where `angle` is `(h, a)`."""
    end = 2 * angle.shape[1]
    pairs = lax.complex(S[..., :end:2], S[..., 1:end:2]) * lax.complex(jnp.cos(angle), -jnp.sin(angle))[:, None]
    return jnp.concatenate([jnp.stack([pairs.real, pairs.imag], -1).reshape(*S.shape[:2], end), S[..., end:]], -1)
