"""The signature and checks of `linear_cross_entropy`, and its derivative when it is summed."""

import math
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int, Shaped

from jax_ssm._core import backend, sharding
from jax_ssm._core.call import Arrays, Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.primitive import run
from jax_ssm._core.sequences.context import AxisName
from jax_ssm._core.signature import leading_letters
from jax_ssm._ops.cross_entropy import xla

_NAME = "linear_cross_entropy"
BY_ROW = Op(_NAME, xla.forward, xla.forward, xla_backward=xla.backward, communicates=True)
WITH_GRADIENTS = Op(f"{_NAME}_with_gradients", xla.with_gradients, xla.with_gradients, communicates=True)


def linear_cross_entropy(
    x: Float[ArrayLike, "*rows width"],
    table: Float[ArrayLike, "vocabulary width"],
    labels: Int[ArrayLike, "*rows"],
    *,
    weights: Shaped[ArrayLike, "*rows"] | None = None,
    scale: float = 1.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    vocabulary_axis_name: AxisName | None = None,
    implementation: Implementation = None,
) -> Float[Array, "..."]:
    """The cross-entropy of a linear head, which holds only a block of the logits at a time:

        logits = scale · x @ table.T
        loss   = weights · (logsumexp(logits) − logits[labels])

    Args:
      x: The features. The products take their operands in its dtype, and the logits and all sums are float32.
      table: A vector for each class, in any floating dtype.
      labels: A negative label is ignored: its row gives 0 and zero gradients, whatever it holds. A label past the
        vocabulary gives NaN.
      weights: Numbers, or a boolean mask. They are 1 by default.
      scale: Static.
      reduction: "none" for each row's loss, "sum", or "mean". That is the sum over the total weight of the labels that
        are not ignored, or 0 if that total is 0.
      vocabulary_axis_name: Inside `shard_map`, the axis that splits `table`. `labels` count over all its shards.
      implementation: "cuda", "xla" or None. All three run XLA's matrix products and reductions.

    Returns:
      A float32 scalar, or with "none" an array of the shape of `labels`.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm
      >>> x, table, labels = jnp.ones((3, 8)), jnp.ones((2, 8)), jnp.array([0, -1, 1])
      >>> [round(loss, 3) for loss in jax_ssm.linear_cross_entropy(x, table, labels, reduction="none").tolist()]
      [0.693, 0.0, 0.693]
    """
    check = Arguments(_NAME, {"v": "vocabulary", "d": "width"})
    backend.check_request(check.op, implementation, None)
    features = check.floating("x", x)
    if features.ndim == 0:
        check.fail("x is a scalar, but must be (..., width).")
    check.sizes["d"] = features.shape[-1]
    vectors = check.floating("table", table, "vd")
    check.nonempty("table", "v")
    ids = check.indices("labels", labels)
    wide = at_least_float32(features.dtype)
    factors = jnp.ones_like(ids, wide) if weights is None else check_weights(check, weights, wide)
    for name, value in {"labels": ids, "weights": factors}.items():
        if value.shape != features.shape[:-1]:
            check.fail(f"{name} has shape {value.shape}, but must be x.shape[:-1] = {features.shape[:-1]}.")
    if not math.isfinite(scale := check.real("scale", scale)):
        check.fail(f"scale is {scale}, but must be finite.")
    if reduction not in ("mean", "sum", "none"):
        check.fail(f'reduction is {reduction!r}. Use "mean", "sum" or "none".')

    ignored, unknown = ids < 0, ids >= len(vectors) * _count_shards(check, vocabulary_axis_name)
    features, factors = jnp.where(ignored[..., None], 0, features), jnp.where(ignored, 0, factors)
    if reduction == "none":
        return jnp.where(unknown, jnp.nan, factors * _losses(scale, features, vectors, ids, vocabulary_axis_name))
    if vocabulary_axis_name is None:
        loss = _summed(scale, features, vectors, ids, factors)
    else:
        loss = (factors * _losses(scale, features, vectors, ids, vocabulary_axis_name)).sum()
    return jnp.where(unknown.any(), jnp.nan, loss if reduction == "sum" else mean(loss, factors.sum()))


def check_weights(check: Arguments, weights: ArrayLike, dtype: DTypeLike, *shapes: str) -> Array:
    """Real numbers or booleans, as `dtype`."""
    given = check.array("weights", weights)
    if jnp.issubdtype(given.dtype, jnp.complexfloating):
        check.fail(f"weights has dtype {given.dtype}. Pass real numbers or booleans.", TypeError)
    return check.shaped("weights", given.astype(dtype), *shapes)


def mean(loss: Array, weight: Array) -> Array:
    """`loss / weight`, or 0 with zero gradients if `weight` is 0."""
    return jnp.where(weight == 0, 0, loss / jnp.where(weight == 0, 1, weight))


def _count_shards(check: Arguments, axis: AxisName | None) -> int:
    try:
        return 1 if axis is None else lax.axis_size(axis)
    except NameError:
        check.fail(f"vocabulary_axis_name is {axis!r}, which is no axis of a shard_map around this call. Leave it out.")


def _losses(scale: float, x: Array, table: Array, labels: Array, axis: AxisName | None = None) -> Array:
    """Each row's loss. Its backward pass computes the logits again."""
    columns = labels if axis is None else labels - lax.axis_index(axis) * len(table)
    found = _run(BY_ROW, x, table, columns, scale=scale)
    if axis is None:
        return found["normalizer"] - found["picked"]
    top = lax.stop_gradient(found["top"])
    below = top - lax.pmax(top, axis)
    picked = jnp.where((columns >= 0) & (columns < len(table)), found["picked"] + below, 0)
    return jnp.log(lax.psum(jnp.exp(found["normalizer"] + below), axis)) - lax.psum(picked, axis)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _summed(scale: float, x: Array, table: Array, labels: Array, weights: Array) -> Array:
    return (weights * _losses(scale, x, table, labels)).sum()


def _summed_jvp(scale: float, primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """A scalar's gradients are known up to a factor, so they are made while each block of logits is at hand."""
    x, table, labels, weights = primals
    given = zip(("x", "table", "labels", "weights"), tangents, strict=True)
    moving = {name: t for name, t in given if name != "labels" and not isinstance(t, SymbolicZero)}
    of = tuple(name for name in moving if name != "weights")
    found = _run(WITH_GRADIENTS, x, table, labels, weights, scale=scale, of=of)
    found["weights_gradient"] = losses = found["normalizer"] - found["picked"]
    loss = (weights * losses).sum()
    terms = [
        (sharding.like(found[f"{name}_gradient"], jax.typeof(t)) * t.astype(loss.dtype)).sum()
        for name, t in moving.items()
    ]
    return loss, sum(terms, jnp.zeros_like(loss))


_summed.defjvp(_summed_jvp, symbolic_zeros=True)


def _run(op: Op, x: Array, table: Array, labels: Array, weights: Array | None = None, **attributes: Any) -> Arrays:
    # No row axis is `b`, for which a kernel would have to return the table's gradient of each index apart.
    rows, wide = leading_letters(labels.ndim + 1)[1:], at_least_float32(x.dtype)
    # The table comes first, so if one mesh axis splits both it and the rows, it is the rows that are gathered.
    operands = {
        "table": (table.astype(x.dtype), "vd"),
        "x": (x, rows + "d"),
        "labels": (labels, rows),
        "weights": (weights, rows),
    }
    gradients = {f"{name}_gradient": (wide, operands[name][1]) for name in attributes.get("of", ())}
    results = dict.fromkeys(("top", "normalizer", "picked"), (wide, rows)) | gradients
    return run(op, operands, results, split=rows + "v", implementation="xla", attributes=attributes)
