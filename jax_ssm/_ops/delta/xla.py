"""The gated delta rule in `jax.numpy`: a triangular system within a chunk, and a recurrence across chunks.

Token i adds `u[i] ⊗ k[i]` to the state, where the update `u[i] = beta[i] · (v[i] - S k[i])` depends on the earlier
tokens' updates. That is linear in `u`, so a chunk's updates come from one solve (Yang and others, 2024).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import widest
from jax_ssm._core.sequences.xla import Chunk, scan_chunks, select
from jax_ssm._ops.matrix_state import chunk_decays

EPSILON = 1e-6  # of `normalize`
# Shorter keys overlap so much that a chunk's terms mostly cancel, and the errors of 16-bit products would be amplified.
SHORTEST_16_BIT_KEY = 32

_CHUNK = 64

_exact_product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def forward(
    *,
    x: Array,
    q: Array,
    k: Array,
    beta: Array,
    scale: float,
    normalize: bool,
    log_decay: Array | None = None,
    **options: Any,
) -> Arrays:
    (h, p), (g, n) = x.shape[2:], k.shape[2:]
    dtype = widest(jnp.float32, x, q, k, log_decay, beta, options.get("state"))
    may_round = x.dtype == jnp.bfloat16 and n >= SHORTEST_16_BIT_KEY
    precision = lax.Precision.DEFAULT if may_round else lax.Precision.HIGHEST

    def step(state: Array, chunk: Chunk) -> tuple[Array, Array]:
        b, size = chunk.real.shape
        now = {name: value.astype(dtype) for name, value in chunk.tokens.items()}
        if normalize:
            now |= {"q": _normalized(now["q"]), "k": _normalized(now["k"])}
        state = state.reshape(b, g, h // g, p, n)
        state, y = _token(state, chunk.fresh, **now) if size == 1 else _chunk(state, chunk.fresh, precision, **now)
        return state.reshape(b, h, p, n), (scale * y).reshape(b, size, h, p).astype(x.dtype)

    log_decay = jnp.zeros_like(beta) if log_decay is None else log_decay
    tokens = {"x": x, "q": q, "k": k, "beta": beta, "log_decay": log_decay}
    return scan_chunks(step, tokens, jnp.zeros((h, p, n), dtype), _CHUNK, **options)


def _normalized(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + EPSILON)


def _token(
    state: Array, fresh: Array | None, *, x: Array, q: Array, k: Array, beta: Array, log_decay: Array
) -> tuple[Array, Array]:
    """A chunk of one token. `state` is (b, g, r, p, n), for the `r` heads of each group."""
    b, g, r, p, n = state.shape
    q, k = q.reshape(b, g, 1, 1, n), k.reshape(b, g, 1, 1, n)
    state = state if fresh is None else select(~fresh[:, 0], state, 0)
    state *= jnp.exp(log_decay).reshape(b, g, r, 1, 1)
    update = beta.reshape(b, g, r, 1) * (x.reshape(b, g, r, p) - (state * k).sum(axis=-1))
    state += update[..., None] * k
    return state, (state * q).sum(axis=-1)


def _chunk(
    state: Array,
    fresh: Array | None,
    precision: lax.Precision,
    *,
    x: Array,
    q: Array,
    k: Array,
    beta: Array,
    log_decay: Array,
) -> tuple[Array, Array]:
    """As `_token`, for tokens `i` and `j`. Padding has `beta = 0` and no decay, and so leaves the state alone."""
    (b, g, r, p, _), size = state.shape, x.shape[1]
    einsum = functools.partial(jnp.einsum, precision=precision)
    decay = chunk_decays(log_decay, fresh).reshape(b, g, r, size, size + 1)
    carried, within = decay[..., :1], decay[..., 1:]
    values, beta = x.swapaxes(1, 2).reshape(b, g, r, size, p), beta.swapaxes(1, 2).reshape(b, g, r, size, 1)

    # Where keys repeat and beta is near 2, an error in the system grows with every token. So it gets full precision.
    overlaps = jnp.einsum("bign,bjgn->bgij", k, k, precision=lax.Precision.HIGHEST)[:, :, None]
    alone = beta * (values - carried * einsum("bign,bgrpn->bgrip", k, state))
    updates = _exact_product(_inverse(beta * overlaps * within), alone)

    scores = einsum("bign,bjgn->bgij", q, k)[:, :, None] * within
    y = einsum("bgrij,bgrjp->bgrip", scores, updates) + carried * einsum("bign,bgrpn->bgrip", q, state)
    state = state * carried[..., -1:, :] + einsum("bgrjp,bjgn->bgrpn", updates * within[..., -1, :, None], k)
    return state, jnp.moveaxis(y, 3, 1)


@jax.custom_jvp
def _inverse(a: Array) -> Array:
    """The inverse of the identity plus what lies below the diagonal of `a`. Each round doubles the inverted blocks.

    JAX's own triangular solve can hang on a CPU, because it waits for the pool of threads that it runs in.
    """
    size = a.shape[-1]
    i = np.arange(size)
    # An element joins two blocks in the round that is the bit length of (row xor column).
    rounds = lax.broadcast_to_rank(np.tril(np.frexp(i[:, None] ^ i)[1], -1), a.ndim)

    def join(number: Array, blocks: Array) -> Array:
        return blocks - _exact_product(_exact_product(blocks, jnp.where(rounds == number, a, 0)), blocks)

    pairs = jnp.where(rounds == 1, -a, lax.broadcast_to_rank(jnp.eye(size, dtype=a.dtype), a.ndim))
    return lax.fori_loop(2, (size - 1).bit_length() + 1, join, pairs)


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -_exact_product(_exact_product(inverse, jnp.tril(tangents[0], -1)), inverse)
