"""`dispatch` and `combine` in `jax.numpy`. Both are gathers."""

from jax import Array

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._ops.route.xla import inverse


def dispatch(*, x: Array, places: Array) -> Arrays:
    return {"y": x[inverse(places.ravel()) // places.shape[1]]}


def combine(*, x: Array, places: Array) -> Arrays:
    return {"y": x[places].sum(axis=1, dtype=at_least_float32(x.dtype))}
