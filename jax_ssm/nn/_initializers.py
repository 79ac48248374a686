"""How parameters start. Values are drawn in float32 and then rounded, since JAX draws few distinct 16-bit numbers."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32


def fan_in_uniform(gain: float = 1.0) -> nnx.Initializer:
    """Uniform within `gain / sqrt(fan in)`. At 1 it is PyTorch's default, which the code of the Mamba papers uses."""
    return nnx.initializers.variance_scaling(gain**2 / 3, "fan_in", "uniform")


def draw(initializer: nnx.Initializer, rngs: nnx.Rngs, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return jnp.asarray(initializer(rngs.params(), shape, at_least_float32(dtype))).astype(dtype)


def uniform(low: float, high: float) -> nnx.Initializer:
    def initialize(key: Array, shape: Sequence[int], dtype: DTypeLike) -> Array:
        return jax.random.uniform(key, shape, dtype, low, high)

    return initialize  # type: ignore[return-value]


def check_rngs(check: Arguments, rngs: nnx.Rngs) -> None:
    if not isinstance(rngs, nnx.Rngs):
        check.fail(f"rngs is of type {type(rngs).__name__}. Pass nnx.Rngs(seed).", TypeError)
    if not hasattr(rngs, "params"):
        check.fail("rngs is without a stream for params. Pass nnx.Rngs(seed).", TypeError)


def check_kernel_inits(
    check: Arguments, kernel_init: nnx.Initializer | None, out_kernel_init: nnx.Initializer | None
) -> tuple[nnx.Initializer, nnx.Initializer]:
    """A layer's two keywords, with their defaults filled in."""
    for name, value in ("kernel_init", kernel_init), ("out_kernel_init", out_kernel_init):
        if value is not None and not callable(value):
            check.fail(f"{name} is {value!r}. Pass an initializer, such as nnx.initializers.normal(0.02).", TypeError)
    inward = kernel_init or fan_in_uniform()
    return inward, out_kernel_init or inward


def initial_dt_bias(
    check: Arguments, dt_init_range: tuple[float, float], rngs: nnx.Rngs, size: int, dtype: DTypeLike
) -> Array:
    """Biases whose softplus is log-uniform within `dt_init_range`."""
    if not isinstance(dt_init_range, tuple | list) or len(dt_init_range) != 2:
        check.fail(f"dt_init_range is {dt_init_range!r}. Pass a pair (low, high).", TypeError)
    low, high = (check.real("dt_init_range", bound) for bound in dt_init_range)
    if not 0 < low <= high < math.inf:
        check.fail(f"dt_init_range is {dt_init_range}, but must be (low, high) with 0 < low <= high < inf.")
    step = jnp.exp(draw(uniform(math.log(low), math.log(high)), rngs, (size,), dtype))
    return step + jnp.log(-jnp.expm1(-step))
