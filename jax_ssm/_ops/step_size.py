"""The step size of both scans: clip(softplus(dt + dt_bias), *dt_limit), with each part only if it is asked for."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.checks import Arguments


class StepSize(NamedTuple):
    """The static options, under the names that `ffi/common/step_size.h` reads."""

    dt_softplus: bool
    dt_low: float
    dt_high: float

    def __call__(self, dt: Array, dt_bias: Array | None) -> Array:
        delta = dt if dt_bias is None else dt + dt_bias.astype(dt.dtype)
        delta = jax.nn.softplus(delta) if self.dt_softplus else delta
        # Unlike jnp.clip, this gives a value on a limit its whole gradient, as the kernels do.
        return jnp.where(delta < self.dt_low, self.dt_low, jnp.where(delta > self.dt_high, self.dt_high, delta))


def check_step_size(check: Arguments, dt_softplus: Any, dt_limit: Any) -> StepSize:
    limit = (-math.inf, math.inf) if dt_limit is None else dt_limit
    if not isinstance(limit, tuple | list) or len(limit) != 2:
        check.fail(f"dt_limit is {dt_limit!r}, but must be a static pair (low, high) or None.", TypeError)
    low, high = (check.real(f"dt_limit[{i}]", bound) for i, bound in enumerate(limit))
    if not low <= high:
        check.fail(f"dt_limit is {(low, high)}, but must be (low, high) with low <= high.")
    return StepSize(check.flag("dt_softplus", dt_softplus), low, high)
