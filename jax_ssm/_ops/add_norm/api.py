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
from jax_ssm._core.primitive import Operands, run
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
DTYPE = jnp.bfloat16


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
) -> tuple[Float[Array, "b t d"], Float[Array, "b t d"]]:
    """`total = x + multiplier · y` in the float32 of `x`, and `norm(total)` in bfloat16. The norm has one group.

    The backward pass keeps the second result and one number a row, but neither `x` nor `total`. It divides that result
    by the norm's gain, `offset + scale`, so a gain that is nearer to zero than `xla.LEAST_GAIN` counts as that.
    """
    if y is not None and y.dtype != DTYPE:
        x, y = x + multiplier * y.astype(x.dtype), None
    settings = _Settings(float(norm.epsilon), float(norm.offset), float(multiplier), implementation)
    return _traced_once(settings, x, y, jnp.asarray(norm.scale))


@partial(jax.jit, static_argnums=0)
def _traced_once(settings: _Settings, x: Array, y: Array | None, scale: Array) -> tuple[Array, Array]:
    results = _add_norm(settings, x, y, scale)
    return results["total"], results["normed"]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _add_norm(settings: _Settings, x: Array, y: Array | None, scale: Array) -> Arrays:
    rows = leading_letters(x.ndim - 1)
    operands = {"x": (x, rows + "n"), "y": (y, rows + "n"), "scale": (scale, "n")}
    results = _run(settings, rows, operands, "", epsilon=settings.epsilon)
    return results | {"total": x} if y is None else results


def _add_norm_jvp(settings: _Settings, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Arrays, Arrays]:
    results, rows = _add_norm(settings, *primals), leading_letters(primals[0].ndim - 1)
    d_x, d_y, d_scale = (None if isinstance(t, SymbolicZero) else t for t in tangents)
    operands = {
        "normed": (results["normed"], rows + "n"),
        "factor": (results["factor"], rows),
        "scale": (primals[2], "n"),
        "d_x": (d_x, rows + "n"),
        "d_y": (d_y, rows + "n"),
        "d_scale": (d_scale, "n"),
    }
    derived = _run(settings, rows, operands, "d_")
    return results, {name: derived[f"d_{name}"] for name in results}


_add_norm.defjvp(_add_norm_jvp, symbolic_zeros=True)


def _run(settings: _Settings, rows: str, operands: Operands, prefix: str, **attributes: float) -> Arrays:
    """The op or, with the prefix "d_", its derivative."""
    results = {"total": (jnp.float32, rows + "n"), "normed": (DTYPE, rows + "n"), "factor": (jnp.float32, rows)}
    return run(
        ADD_NORM,
        operands,
        {prefix + name: port for name, port in results.items()},
        split=rows,
        implementation=settings.implementation,
        attributes=attributes | {"offset": settings.offset, "multiplier": settings.multiplier},
        linear=bool(prefix),
    )
