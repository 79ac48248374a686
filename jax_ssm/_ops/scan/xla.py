"""`selective_scan` in `jax.numpy`. Only one chunk's states exist at a time, in the backward pass too."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import widest
from jax_ssm._core.sequences.xla import Chunk, scan_chunks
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
    d, n = A.shape
    dtype = widest(jnp.float32, x, dt, A, B, C, D, z, dt_bias, options.get("state"))

    def by_channel(weights: Array) -> Array:
        """B or C, in a shape that broadcasts to (b, size, d, n)."""
        if weights.ndim == 4:
            return weights.repeat(d // weights.shape[2], axis=2)
        return weights[:, :, None] if weights.ndim == 3 else weights.astype(dtype)[None, None]

    def step(state: Array, chunk: Chunk) -> tuple[Array, Array]:
        now = {name: value.astype(dtype) for name, value in chunk.tokens.items()}
        delta = jnp.where(chunk.real[..., None], step_size(now["dt"], dt_bias), 0)
        decays = jnp.exp(jnp.where(chunk.real[..., None, None], delta[..., None] * A.astype(dtype)[None, None], 0))
        if chunk.fresh is not None:
            decays = jnp.where(chunk.fresh[..., None, None], 0, decays)
        state, states = _accumulate(state, decays, (delta * now["x"])[..., None] * by_channel(now.get("B", B)))

        y = (states * by_channel(now.get("C", C))).sum(axis=-1)
        if D is not None:
            y += D.astype(dtype)[None, None] * now["x"]
        if z is not None:
            y *= jax.nn.silu(now["z"])
        return state, y.astype(x.dtype)

    operands = {"x": x, "dt": dt, "B": B, "C": C, "z": z}
    tokens = {name: value for name, value in operands.items() if value is not None and value.ndim > 2}
    return scan_chunks(step, tokens, jnp.zeros((d, n), dtype), _CHUNK, **options)


def _accumulate(state: Array, decays: Array, inputs: Array) -> tuple[Array, Array]:
    """state ← decay · state + input along axis 1. Returns the last state, and all of them."""

    def visit(state: Array, token: tuple[Array, Array]) -> tuple[Array, Array]:
        state = token[0] * state + token[1]
        return state, state

    state, states = lax.scan(visit, state, (decays.swapaxes(0, 1), inputs.swapaxes(0, 1)))
    return state, states.swapaxes(0, 1)
