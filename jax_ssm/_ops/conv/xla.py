"""`causal_conv1d` in `jax.numpy`: a sum of shifted copies of the input."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import widest
from jax_ssm._core.sequences.order import places
from jax_ssm._core.sequences.xla import Chunk, scan_chunks


def forward(*, x: Array, weight: Array, silu: bool, start: int, bias: Array | None = None, **options: Any) -> Arrays:
    k, d = weight.shape
    dtype = widest(jnp.float32, x, weight, bias, options.get("state"))

    def step(state: Array, chunk: Chunk) -> tuple[Array, Array]:
        size = chunk.real.shape[1]
        window = jnp.concatenate([state, chunk.tokens["x"].astype(dtype)], axis=1)
        last = (chunk.real.sum(axis=1, dtype=jnp.int32, keepdims=True) + places(k - 1))[..., None]
        taps, state = [window[:, i : i + size] for i in range(k)], jnp.take_along_axis(window, last, 1, mode="clip")
        if chunk.fresh is not None:
            segment = jnp.pad(jnp.cumsum(chunk.fresh, axis=1), [(0, 0), (k - 1, 0)])[..., None]
            taps = [jnp.where(segment[:, i : i + size] == segment[:, k - 1 :], tap, 0) for i, tap in enumerate(taps)]
            state = jnp.where(jnp.take_along_axis(segment, last, 1, mode="clip") == segment[:, -1:], state, 0)
        y = jnp.zeros((), dtype) if bias is None else bias.astype(dtype)[None, None]
        for w, tap in zip(weight.astype(dtype), taps, strict=True):
            y += w[None, None] * tap
        return state, (jax.nn.silu(y) if silu else y).astype(x.dtype)

    # Nothing here is larger than x, so a row needs only one chunk.
    return scan_chunks(step, {"x": x[..., start : start + d]}, jnp.zeros((k - 1, d), dtype), x.shape[1], **options)
