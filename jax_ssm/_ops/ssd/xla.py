"""`ssd` in `jax.numpy`: quadratic within a chunk and recurrent across chunks (Dao and Gu, 2024).

A step takes a span of many chunks at once, so that its products are large. Only the spans follow one another, which
bounds the memory that a long row needs. The axes are chunks `c` and `d`, the heads `r` of a group, and a chunk's tokens
`i`, `j` and `k`. In the order used here, no product needs a transposed copy of its factors.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import widest
from jax_ssm._core.precision import precision_for
from jax_ssm._core.sequences.xla import Chunk, scan_chunks
from jax_ssm._ops.matrix_state import chunk_decays
from jax_ssm._ops.step_size import StepSize

_CHUNK = 128
_SPAN_CHUNKS = 32
_SPAN_BYTES = 1 << 30  # of a span's largest intermediate
_FEW_TOKENS = 16  # up to here, rounding the factors to bfloat16 would save nothing
_WIPE = -1024.0  # a log decay whose exp is 0 in every dtype
_GRID = 64  # float32 adds a chunk's multiples of 1 / _GRID exactly, if none is larger than _WIPE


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
    (b, t, h, p), (g, n) = x.shape, B.shape[2:]
    dtype = widest(jnp.float32, x, dt, A, B, C, D, z, dt_bias, options.get("state"))
    precision = precision_for(x.dtype)
    # float16 is left wide, because a state can overflow it.
    narrow = dtype == jnp.float32 and x.dtype == B.dtype == C.dtype == jnp.bfloat16
    factor = x.dtype if narrow else dtype
    chunk_bytes = b * h * max(_CHUNK, p) * max(_CHUNK, n) * factor.itemsize
    # With offsets, each sequence is padded to whole spans.
    span = _span_size(t, chunk_bytes) if options.get("offsets") is None else _CHUNK

    def step(state: Array, chunk: Chunk) -> tuple[Array, Array]:
        size, real = chunk.real.shape[1], chunk.real[..., None]
        delta = jnp.where(real, step_size(chunk.tokens["dt"].astype(dtype), dt_bias), 0)
        rates = chunk.tokens["A"] if A.ndim == 3 else A[None, None]
        log_decay = jnp.where(real, jnp.maximum(delta * rates.astype(dtype), _WIPE), 0)
        if chunk.fresh is not None:
            log_decay = jnp.where(chunk.fresh[..., None], _WIPE, log_decay)

        def by_group(x: Array) -> Array:
            return _by_chunk(x.reshape(b, size, g, h // g, *x.shape[3:])).astype(dtype)

        inputs = by_group(chunk.tokens["x"])
        is_zero = size >= t and options.get("state") is None
        state, y = _span(
            None if is_zero else state.reshape(b, g, h // g, p, n),
            factor if size > _FEW_TOKENS else dtype,
            precision,
            x=inputs,
            delta=by_group(delta),
            log_decay=by_group(log_decay),
            B=_by_chunk(chunk.tokens["B"]).astype(dtype),
            C=_by_chunk(chunk.tokens["C"]).astype(dtype),
            fresh=None if chunk.fresh is None else _by_chunk(chunk.fresh),
        )
        if D is not None:
            y += D.astype(dtype).reshape(1, 1, g, h // g, -1, 1) * inputs
        if z is not None:
            y *= jax.nn.silu(by_group(chunk.tokens["z"]))
        y = jnp.moveaxis(y.astype(x.dtype), (0, -1), (1, 2)).reshape(b, y.shape[0] * y.shape[-1], h, p)
        return state.reshape(b, h, p, n), y[:, :size]

    tokens = {"x": x, "dt": dt, "B": B, "C": C} | ({} if z is None else {"z": z}) | ({"A": A} if A.ndim == 3 else {})
    return scan_chunks(step, tokens, jnp.zeros((h, p, n), dtype), span, **options)


def _span_size(t: int, chunk_bytes: int) -> int:
    """Divides a row evenly among as few spans as the limits allow."""
    most = max(1, min(_SPAN_CHUNKS, _SPAN_BYTES // max(1, chunk_bytes)))
    spans = max(1, -(-t // (most * _CHUNK)))
    return -(-t // (spans * _CHUNK)) * _CHUNK


def _by_chunk(x: Array) -> Array:
    """(b, tokens, ...) -> (c, b, ..., i), padded with zeros."""
    b, tokens, *rest = x.shape
    size = min(tokens, _CHUNK)
    x = jnp.pad(x, [(0, 0), (0, -tokens % size)] + [(0, 0)] * len(rest))
    return jnp.moveaxis(x.reshape(b, x.shape[1] // size, size, *rest), (1, 2), (0, -1))


def _span(
    state: Array | None,
    factor: DTypeLike,
    precision: lax.Precision,
    *,
    x: Array,
    delta: Array,
    log_decay: Array,
    B: Array,
    C: Array,
    fresh: Array | None,
) -> tuple[Array, Array]:
    """The last state and `y`. A `state` of None is zero. The large products read and write the dtype `factor`."""
    einsum = functools.partial(jnp.einsum, precision=precision)

    def product(axes: str, left: Array, right: Array) -> Array:
        return einsum(axes, left.astype(factor), right.astype(factor)).astype(x.dtype)

    through = jnp.tri(x.shape[-1], dtype=x.dtype)
    before, after = _sums(through, log_decay), _sums(1 - through, log_decay)
    added = product("cbgrpj,cbgnj->cbgrpn", x * (delta * jnp.exp(after))[..., None, :], B)
    entering, state = _pass_states(state, added, before[..., -1], precision)

    y = x * (delta * (C * B).sum(axis=3, keepdims=True))[..., None, :]
    if x.shape[-1] > 1:
        scores = einsum("cbgni,cbgnj->cbgij", C.astype(factor), B.astype(factor), preferred_element_type=x.dtype)
        y += _weighted_sum(precision, x.astype(factor), _earlier_weights(scores, delta, log_decay, fresh))
    y += product("cbgrpn,cbgni->cbgrpi", entering, C) * jnp.exp(before)[..., None, :]
    return state, y


def _sums(chosen: Array, terms: Array) -> Array:
    """For each token i, the sum of the terms k for which `chosen[..., i, k]` is 1."""
    axes = "cbik" if chosen.ndim == 4 else "ik"
    return jnp.einsum(f"cbgrk,{axes}->cbgri", terms, chosen, precision=lax.Precision.HIGHEST)


def _earlier_weights(scores: Array, delta: Array, log_decay: Array, fresh: Array | None) -> Array:
    """The weight of token j's `x` in token i's `y`, for j < i.

    A difference of two running sums would lose small steps that follow a large one. So each log decay is split into a
    coarse part, whose sums are exact, and a small rest, which carries the gradient. The diagonal is left out because
    its terms cancel in that gradient, and under strong decay their rounding would be all that remained.
    """
    size = delta.shape[-1]
    through = jnp.tri(size, dtype=delta.dtype)
    coarse = lax.stop_gradient(jnp.round(log_decay * _GRID) / _GRID)
    sums = _sums(through, coarse)
    earlier = lax.broadcast_to_rank(jnp.tri(size, k=-1, dtype=bool), sums.ndim + 1)
    decay = jnp.exp(jnp.where(earlier, sums[..., :, None] - sums[..., None, :], -jnp.inf))
    if fresh is not None:  # or the rounding of one document's gradient would reach the document before it
        segment = jnp.cumsum(fresh, axis=-1)
        through = jnp.where(segment[..., :, None] == segment[..., None, :], through[None, None], 0)
    rest = _sums(through, log_decay - coarse)
    # Without the barrier, XLA moves the large sums for these two gradients into a small kernel that sums serially.
    reading, writing = lax.optimization_barrier((jnp.exp(rest), jnp.exp(-rest) * delta))
    return scores[:, :, :, None] * decay * (reading[..., :, None] * writing[..., None, :])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _weighted_sum(precision: lax.Precision, x: Array, weights: Array) -> Array:
    """Rounds the weights to the dtype of `x`, but not their gradient, whose terms cancel in the gradient of `A`."""
    return jnp.matmul(x, weights.astype(x.dtype).mT, precision=precision).astype(weights.dtype)


@_weighted_sum.defjvp
def _weighted_sum_jvp(
    precision: lax.Precision, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (x, weights), (d_x, d_weights) = primals, tangents
    product = functools.partial(jnp.matmul, precision=precision)
    d_y = product(d_x, weights.astype(x.dtype).mT).astype(weights.dtype)
    return _weighted_sum(precision, x, weights), d_y + product(x.astype(weights.dtype), d_weights.mT)


def _pass_states(state: Array | None, added: Array, log_decay: Array, precision: lax.Precision) -> tuple[Array, Array]:
    """The state before each chunk and after the last, from what each chunk adds and how much it decays."""
    c, b, g, r, p, n = added.shape
    if c == 1:
        state = jnp.zeros_like(added[0]) if state is None else state
        return state[None], state * jnp.exp(log_decay[0])[..., None, None] + added[0]

    heads = b * g * r
    decay = chunk_decays(log_decay.reshape(1, c, heads), None)[0]
    start = jnp.broadcast_to(jnp.eye(1, c + 1, dtype=decay.dtype), (heads, 1, c + 1))
    to_each, to_end = jnp.concatenate([start, decay[:, :-1]], axis=1), decay[:, -1]
    added = added.reshape(c, heads, p * n)
    entering = jnp.matmul(to_each[..., 1:], added.swapaxes(0, 1), precision=precision).swapaxes(0, 1)
    last = (added * to_end[:, 1:].T[..., None]).sum(axis=0)
    if state is not None:
        state = state.reshape(heads, p * n)
        entering += to_each[..., 0].T[..., None] * state[None]
        last += to_end[:, :1] * state
    return entering.reshape(c, b, g, r, p, n), last.reshape(b, g, r, p, n)
