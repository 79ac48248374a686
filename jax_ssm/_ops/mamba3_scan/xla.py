"""`mamba3_scan` in `jax.numpy`: quadratic within a chunk and recurrent across chunks.

A chunk rotates `B` and `C` by the angle since its start, in place of the state, and then the state once at its end.
The axes `i` and `j` are a chunk's tokens, and `r` and `u` their ranks.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import widest
from jax_ssm._core.precision import precision_for
from jax_ssm._core.sequences.xla import Chunk, scan_chunks
from jax_ssm._ops.matrix_state import chunk_decays

_ROWS, _FEWEST_TOKENS = 64, 16  # of a chunk. It has a row for each rank of each token
_TOKENS = ("x", "B", "C", "log_decay", "dt", "frequency", "now", "later")


def forward(*, B_bias: Array, C_bias: Array, D: Array, **arguments: Any) -> Arrays:
    tokens = {name: arguments.pop(name) for name in _TOKENS}
    (h, r, p), n, narrow = tokens["x"].shape[2:], B_bias.shape[2], tokens["x"].dtype
    dtype = widest(jnp.float32, *tokens.values(), B_bias, C_bias, D, arguments.get("state"))
    einsum = functools.partial(jnp.einsum, precision=precision_for(narrow))

    def step(state: Array, chunk: Chunk) -> tuple[Array, Array]:
        x, B, C, log_decay, dt, frequency, now, later = (chunk.tokens[name].astype(dtype) for name in _TOKENS)
        angles = _running_sums(dt[..., None] * frequency[:, :, None], chunk.fresh)
        keys, queries = (
            rotated(by_head(factor, h) + bias.astype(dtype)[None, None], angles[:, :, :, None])
            for factor, bias in ((B, B_bias), (C, C_bias))
        )
        decays = chunk_decays(log_decay, chunk.fresh)
        carried, written = decays[..., 0], decays[..., 1:] * later.mT[:, :, None]
        weights = jnp.where(jnp.eye(x.shape[1], dtype=bool)[None, None], now.mT[..., None], written)

        scores = einsum("bihrn,bjhun->bhirju", queries, keys) * weights[:, :, :, None, :, None]
        y = einsum("bhirju,bjhup->bihrp", scores, x) + D.astype(dtype).reshape(1, 1, h, 1, 1) * x
        y += einsum("bihrn,bhpn->bihrp", queries, state) * carried.mT[..., None, None]
        added = einsum("bjhup,bjhun->bhpn", x * written[:, :, -1].mT[..., None, None], keys)
        return rotated(state * carried[:, :, -1, None, None] + added, -angles[:, -1, :, None]), y.astype(narrow)

    return scan_chunks(step, tokens, jnp.zeros((h, p, n), dtype), max(_FEWEST_TOKENS, _ROWS // r), **arguments)


def rotated(x: Array, angles: Array) -> Array:
    """Rotates features `2j` and `2j + 1` of the last axis by `angles[..., j]`. Those past the angles stay."""
    pairs = x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2)
    angles = jnp.pad(angles, [(0, 0)] * (angles.ndim - 1) + [(0, pairs.shape[-2] - angles.shape[-1])])
    cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), pairs[..., 0], pairs[..., 1]
    return jnp.stack([first * cos - second * sin, first * sin + second * cos], axis=-1).reshape(x.shape)


def by_head(x: Array, h: int) -> Array:
    """`(b, t, r, g, n)` -> `(b, t, h, r, n)`."""
    return x.swapaxes(2, 3).repeat(h // x.shape[3], axis=2)


def _running_sums(terms: Array, fresh: Array | None) -> Array:
    """Over the tokens of `(b, size, h, a)`. They start anew with each segment, which so owes nothing to the others."""
    b, size = terms.shape[:2]
    through = jnp.broadcast_to(jnp.tri(size, dtype=bool), (b, size, size))
    if fresh is not None:
        segment = jnp.cumsum(fresh, axis=1)
        through &= segment[:, :, None] == segment[:, None]
    return jnp.einsum("bij,bjha->biha", through.astype(terms.dtype), terms, precision=lax.Precision.HIGHEST)
