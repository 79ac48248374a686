"""The signatures of `dispatch` and `combine`. Each is the other's transpose, so a backward pass keeps only `places`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
from jax import Array
from jaxtyping import Float, Int

from jax_ssm._core.call import Arrays, Implementation, Op, Types
from jax_ssm._core.primitive import run
from jax_ssm._ops.dispatch import cuda, xla


class _Map(NamedTuple):
    """A linear map from "x" to "y", and the letters of those."""

    xla: Callable[..., Arrays]
    cuda: Callable[..., Arrays]
    x: str
    y: str


def _op(name: str, forward: _Map, transpose: _Map) -> tuple[Op, _Map]:
    def on_cuda(wanted: Types, *, places: Array, d_y: Array) -> Arrays:
        return {"d_x": transpose.cuda({"y": wanted["d_x"]}, x=d_y, places=places)["y"]}

    op = Op(
        name,
        forward.xla,
        forward.cuda,
        on_cuda,
        xla_backward=lambda *, places, d_y: {"d_x": transpose.xla(x=d_y, places=places)["y"]},
        xla_tangent=lambda *, places, d_x: {"d_y": forward.xla(x=d_x, places=places)["y"]},
        derives_on_xla=True,
    )
    return op, forward


_TO_ROWS, _TO_TOKENS = _Map(xla.dispatch, cuda.dispatch, "td", "rd"), _Map(xla.combine, cuda.combine, "rd", "td")
_OPS = {"dispatch": _op("dispatch", _TO_ROWS, _TO_TOKENS), "combine": _op("combine", _TO_TOKENS, _TO_ROWS)}


def dispatch(x: Float[Array, "t d"], places: Int[Array, "t k"], implementation: Implementation) -> Float[Array, "r d"]:
    """`y[places[i, j]] = x[i]`, where `places` is a permutation of the `t · k` rows."""
    return _apply("dispatch", implementation, x, places)


def combine(x: Float[Array, "r d"], places: Int[Array, "t k"], implementation: Implementation) -> Float[Array, "t d"]:
    """`y[i] = Σ_j x[places[i, j]]`, added up in at least float32."""
    return _apply("combine", implementation, x, places)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _apply(name: str, implementation: Implementation, x: Array, places: Array) -> Array:
    return _bind(name, implementation, x, places, prefix="")


@_apply.defjvp
def _apply_jvp(
    name: str, implementation: Implementation, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return _apply(name, implementation, *primals), _bind(name, implementation, tangents[0], primals[1], prefix="d_")


def _bind(name: str, implementation: Implementation, x: Array, places: Array, *, prefix: str) -> Array:
    op, letters = _OPS[name]
    return run(
        op,
        {"places": (places, "tk"), f"{prefix}x": (x, letters.x)},
        {f"{prefix}y": (x.dtype, letters.y)},
        split="",
        sizes={"r": places.size},
        implementation=implementation,
        linear=bool(prefix),
    )[f"{prefix}y"]
