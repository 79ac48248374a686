"""`ssd` in `jax.numpy`: quadratic within a chunk and recurrent across chunks (Dao and Gu, 2024)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import widest
from jax_ssm._core.sequences.xla import Chunk, scan_chunks
from jax_ssm._ops.matrix_state import chunk_decays
from jax_ssm._ops.step_size import StepSize

_CHUNK = 64


def forward(
    *,
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    step_size: StepSize,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    **options: Any,
) -> Arrays:
    (h, p), (g, n) = x.shape[2:], B.shape[2:]
    dtype = widest(jnp.float32, x, dt, A, B, C, D, z, dt_bias, options.get("state"))
    precision = lax.Precision.DEFAULT if x.dtype.itemsize == 2 else lax.Precision.HIGHEST
    einsum = functools.partial(jnp.einsum, precision=precision)

    def step(state: Array, chunk: Chunk) -> tuple[Array, Array]:
        now = {name: value.astype(dtype) for name, value in chunk.tokens.items()}
        b, size = chunk.real.shape
        delta = jnp.where(chunk.real[..., None], step_size(now["dt"], dt_bias), 0)
        rates = now["A"] if "A" in now else A.astype(dtype)[None, None]
        log_decay = jnp.where(chunk.real[..., None], delta * rates, 0)
        decay = chunk_decays(log_decay, chunk.fresh).reshape(b, g, h // g, size, size + 1)
        carried, within = decay[..., 0], decay[..., 1:]

        inputs = (now["x"] * delta[..., None]).reshape(b, size, g, h // g, p)
        state = state.reshape(b, g, h // g, p, n)
        scores = einsum("bign,bjgn->bgij", now["C"], now["B"])[:, :, None] * within
        y = einsum("bgrij,bjgrp->bigrp", scores, inputs)
        y += einsum("bign,bgrpn->bigrp", now["C"], state) * jnp.moveaxis(carried, 3, 1)[..., None]
        kept = inputs * jnp.moveaxis(within[..., -1, :], 3, 1)[..., None]
        state = state * carried[..., -1, None, None] + einsum("bjgrp,bjgn->bgrpn", kept, now["B"])

        y = y.reshape(b, size, h, p)
        if D is not None:
            y += D.astype(dtype).reshape(1, 1, h, -1) * now["x"]
        if z is not None:
            y *= jax.nn.silu(now["z"])
        return state.reshape(b, h, p, n), y.astype(x.dtype)

    tokens = {"x": x, "dt": dt, "B": B, "C": C} | ({} if z is None else {"z": z}) | ({"A": A} if A.ndim == 3 else {})
    return scan_chunks(step, tokens, jnp.zeros((h, p, n), dtype), _CHUNK, **options)
