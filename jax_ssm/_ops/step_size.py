"""The step size of both scans: clip(softplus(dt + dt_bias), *dt_limit), with each part only if it is asked for."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import widest
from jax_ssm._core.sequences.context import Local, Memory
from jax_ssm._core.sequences.xla import select


class StepSize(NamedTuple):
    """The static options, under the names that `ffi/recurrent/step_size.h` reads."""

    dt_softplus: bool
    dt_low: float
    dt_high: float

    def __call__(self, dt: Array, dt_bias: Array | None) -> Array:
        delta = dt if dt_bias is None else dt + lax.broadcast_to_rank(dt_bias.astype(dt.dtype), dt.ndim)
        delta = jax.nn.softplus(delta) if self.dt_softplus else delta
        # Unlike jnp.clip, this gives a value on a limit its whole gradient, as the kernels do.
        return jnp.where(delta < self.dt_low, self.dt_low, jnp.where(delta > self.dt_high, self.dt_high, delta))


def decaying_memory(step_size: StepSize) -> Memory:
    """Over a run of tokens, a scan's state decays by exp(Σ Δ·A)."""

    def log_decay(local: Local, operands: Arrays, real: Array) -> Array:
        dtype = widest(jnp.float32, operands["dt"], operands["A"])
        dt, A = select(real, operands["dt"], 0).astype(dtype), operands["A"].astype(dtype)
        delta = select(real, step_size(dt, operands.get("dt_bias")), 0)
        if A.ndim == 3:  # a rate for each token
            return (delta * select(real, A, 0)).sum(axis=1)
        total = delta.sum(axis=1)
        return select(real.any(axis=1), (total if A.ndim == 1 else total[..., None]) * A[None], 0)

    def fade(log_decay: Array, state: Array) -> Array:
        dtype, decay = widest(state, log_decay), jnp.exp(log_decay)
        return state.astype(dtype) * jnp.expand_dims(decay, range(decay.ndim, state.ndim)).astype(dtype)

    return Memory(log_decay, fade)


def check_step_size(check: Arguments, dt_softplus: Any, dt_limit: Any) -> StepSize:
    limit = (-math.inf, math.inf) if dt_limit is None else dt_limit
    if not isinstance(limit, tuple | list) or len(limit) != 2:
        check.fail(f"dt_limit is {dt_limit!r}, but must be a static pair (low, high) or None.", TypeError)
    low, high = (check.real(f"dt_limit[{i}]", bound) for i, bound in enumerate(limit))
    if not low <= high:
        check.fail(f"dt_limit is {(low, high)}, but must be (low, high) with low <= high.")
    return StepSize(check.flag("dt_softplus", dt_softplus), low, high)
