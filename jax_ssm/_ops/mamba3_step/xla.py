"""`mamba3_step` in `jax.numpy`, token by token."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import widest
from jax_ssm._core.sequences.xla import Chunk, scan_chunks
from jax_ssm._ops.conv import xla as conv
from jax_ssm._ops.mamba3_scan.xla import by_head, rotated
from jax_ssm._ops.mamba3_step import formulas
from jax_ssm._ops.mamba3_step.formulas import Steps, Tokens, Weights


def forward(*, conv_state: Array, state: Array, min_rate: float, epsilon: float, **arguments: Any) -> Arrays:
    tokens = Tokens(*map(arguments.pop, Tokens._fields))
    weights = Weights(*(arguments.pop(name, None) for name in Weights._fields))
    (b, t, h, p), (r, n), width = tokens.x.shape, weights.B_bias.shape[1:], conv_state.shape[-1]
    dtype = widest(jnp.float32, *tokens, *weights, state)
    B, C = (by_head(x, h) for x in formulas.normalized(tokens, weights, epsilon))
    C = C.astype(dtype) + formulas.paired(weights.C_bias, r).astype(dtype)[None, None]

    # A convolution with the taps 1 and 0 gives each token the one before it.
    own = jnp.concatenate([tokens.x, B.reshape(b, t, h, r * n)], axis=-1)
    taps, window = (
        jnp.broadcast_to(jnp.eye(2, 1), (2, h * width)),
        conv_state.reshape(*conv_state.shape[:-2], h * width),
    )
    shifted = conv.forward(x=own.reshape(b, t, h * width), weight=taps, silu=False, start=0, state=window, **arguments)

    def step(S: Array, chunk: Chunk) -> tuple[Array, Array]:
        token = {name: x[:, 0].astype(dtype) for name, x in chunk.tokens.items()}
        dt, log_decay, now, before, frequency = (token[name][..., None, None] for name in Steps._fields)
        S = S if chunk.fresh is None else jnp.where(chunk.fresh[..., None, None], 0, S)
        S += before * formulas.written(token["previous"], weights)
        S = rotated(S * jnp.exp(log_decay), -dt * frequency.swapaxes(1, 3))
        S += now * formulas.written(token["x"], weights)
        skip = weights.D.astype(dtype)[None, :, None, None] * formulas.by_rank(token["x"][..., :p], weights.mimo_x)
        return S, ((S[:, :, None] * token["C"][..., None, :]).sum(axis=-1) + skip)[:, None]

    inputs = {"x": own, "previous": shifted["y"].reshape(own.shape), "C": C}
    inputs |= formulas.discretized(tokens, weights, min_rate)._asdict()
    results = scan_chunks(step, inputs, jnp.zeros((h, p, n), dtype), 1, state=state, **arguments)
    y = formulas.gated(results["y"], tokens.z, weights)
    return results | {"y": y, "conv_state": shifted["state"].reshape(conv_state.shape)}
