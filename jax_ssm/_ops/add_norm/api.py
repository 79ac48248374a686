"""The signature of `add_norm`, and a derivative that needs only its results."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Float

from jax_ssm._core.call import Arrays, Implementation, Op
from jax_ssm._core.primitive import run
from jax_ssm._core.signature import leading_letters
from jax_ssm._ops.add_norm import cuda, xla
from jax_ssm._ops.gated_norm.cuda import MAX_WIDTH
from jax_ssm._ops.project.api import Norm

ADD_NORM = Op(
    "add_norm",
    xla.forward,
    cuda.forward,
    cuda.backward,
    xla_backward=xla.backward,
    xla_tangent=xla.tangent,
    derives_on_xla=True,
)
DTYPE = jnp.dtype(jnp.bfloat16)

_Results = tuple[Array, list[Array], Array]  # the total, the copies of its norm, and each row's factor


class _Settings(NamedTuple):
    epsilon: float
    offset: float
    multiplier: float
    implementation: Implementation


def serves(dtype: DTypeLike, width: int) -> bool:
    """Whether `add_norm` can give `width` features in `dtype`. Float16 lacks the range that its derivative needs."""
    return dtype == DTYPE and width <= MAX_WIDTH


def add_norm(
    x: Float[Array, "b t d"],
    y: Float[Array, "b t d"] | None,
    norm: Norm,
    *,
    multiplier: float = 1.0,
    implementation: Implementation = None,
) -> tuple[Float[Array, "b t d"], list[Float[Array, "b t d"]]]:
    """`total = x + multiplier · y` in the float32 of `x`, and `norm(total)` in bfloat16. The norm has one group.

    The norm comes as a list that repeats one array. Give each of its readers an item of its own, and the backward
    kernel adds up their gradients as it loads them.

    The backward pass keeps the norm and one number a row, but neither `x` nor `total`. It divides the norm
    by its gain, `offset + scale`, so a gain that is nearer to zero than `xla.LEAST_GAIN` counts as that.
    """
    if y is not None and y.dtype != DTYPE:
        x, y = x + multiplier * y.astype(x.dtype), None
    settings = _Settings(float(norm.epsilon), float(norm.offset), float(multiplier), implementation)
    total, copies, _ = _add_norm(settings, x, y, jnp.asarray(norm.scale))
    return total, copies


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _add_norm(settings: _Settings, x: Array, y: Array | None, scale: Array) -> _Results:
    results = _forward(settings, x, y, scale)
    return x if y is None else results["total"], [results["normed"]] * len(xla.COPIES), results["factor"]


def _add_norm_jvp(
    settings: _Settings, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[_Results, _Results]:
    total, [normed, *_], factor = _add_norm(settings, *primals)
    moving = (None if isinstance(t, SymbolicZero) else t for t in tangents)
    derived = _tangent(settings, normed, factor, primals[2], *moving)
    copies = [derived[name] for name in xla.COPIES]
    return (total, [normed] * len(copies), factor), (derived["d_total"], copies, derived["d_factor"])


_add_norm.defjvp(_add_norm_jvp, symbolic_zeros=True)


@partial(jax.jit, static_argnums=0)
def _forward(settings: _Settings, x: Array, y: Array | None, scale: Array) -> Arrays:
    rows = leading_letters(x.ndim - 1)
    operands = {"x": (x, rows + "n"), "y": (y, rows + "n"), "scale": (scale, "n")}
    results = {"normed": (DTYPE, rows + "n"), "factor": (x.dtype, rows)}
    if y is not None:
        results["total"] = (x.dtype, rows + "n")
    attributes = {"epsilon": settings.epsilon, "offset": settings.offset, "multiplier": settings.multiplier}
    return run(ADD_NORM, operands, results, split=rows, implementation=settings.implementation, attributes=attributes)


@partial(jax.jit, static_argnums=0)
def _tangent(settings: _Settings, normed: Array, factor: Array, scale: Array, *tangents: Array | None) -> Arrays:
    rows, (d_x, d_y, d_scale) = leading_letters(factor.ndim), tangents
    operands = {"normed": (normed, rows + "n"), "factor": (factor, rows), "scale": (scale, "n")}
    results = {"d_total": (factor.dtype, rows + "n"), "d_factor": (factor.dtype, rows)}
    return run(
        ADD_NORM,
        operands | {"d_x": (d_x, rows + "n"), "d_y": (d_y, rows + "n"), "d_scale": (d_scale, "n")},
        results | dict.fromkeys(xla.COPIES, (normed.dtype, rows + "n")),
        split=rows,
        implementation=settings.implementation,
        attributes={"offset": settings.offset, "multiplier": settings.multiplier},
        linear=True,
    )
