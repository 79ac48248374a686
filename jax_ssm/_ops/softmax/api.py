"""The signature and checks of `softmax`."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.primitive import run
from jax_ssm._core.signature import leading_letters
from jax_ssm._ops.softmax import cuda, xla

SOFTMAX = Op("softmax", xla.forward, cuda.forward, cuda.backward)


def softmax(
    x: Float[ArrayLike, "*rows n"],
    *,
    scale: float = 1.0,
    mask: Float[ArrayLike, "..."] | Bool[ArrayLike, "..."] | None = None,
    slopes: Float[ArrayLike, "..."] | None = None,
    implementation: Implementation = None,
) -> Float[Array, "*rows n"]:
    """The softmax over the last axis, of any width `n`:

        y = softmax(x · scale + slopes[..., None, None] · mask)

    Args:
      x: The scores, in float32, bfloat16 or float16.
      scale: Static.
      mask: Broadcasts to `x`, without a copy. It is floating and added, or boolean. False and −inf drop an element,
        whatever `x` holds there.
      slopes: Broadcasts to `x.shape[:-2]`, as `alibi_slopes(heads)` does. Needs a floating `mask`.
      implementation: "cuda", "xla", or None for the kernels on an NVIDIA GPU and XLA elsewhere.

    Returns:
      `y` in the dtype of `x`. A row with nothing kept is all zeros.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm
      >>> mask = jnp.array([[True, True, False], [False, False, False]])
      >>> jax_ssm.softmax(jnp.ones((2, 3)), mask=mask).tolist()
      [[0.5, 0.5, 0.0], [0.0, 0.0, 0.0]]
    """
    check = Arguments("softmax")
    scores = check.floating("x", x)
    if scores.ndim == 0:
        check.fail("x is a scalar, but must have an axis to normalise. Pass x[None].")
    factor = check.real("scale", scale)
    if not math.isfinite(factor):
        check.fail(f"scale is {factor}, but must be finite.")

    rows = jnp.atleast_2d(scores)
    letters = leading_letters(rows.ndim - 1) + "t"

    def broadcast(value: Array) -> tuple[Array, str]:
        value = lax.expand_dims(value, range(rows.ndim - value.ndim))
        return value, "".join(c if m == n else "1" for c, m, n in zip(letters, value.shape, rows.shape, strict=True))

    operands = {"x": (rows, letters)}
    if mask is not None:
        operands["mask"] = broadcast(_check_mask(check, mask, scores.shape))
    if slopes is not None:
        if mask is None or operands["mask"][0].dtype == np.bool_:
            check.fail("slopes multiply the mask, so they need a floating one. Pass the distances j - i as mask.")
        factors = _broadcastable(check, "slopes", check.floating("slopes", slopes), "x.shape[:-2]", scores.shape[:-2])
        operands["slopes"] = broadcast(factors[..., None, None])
    results = run(
        SOFTMAX,
        operands,
        {"y": (rows.dtype, letters)},
        split=letters[:-1],
        implementation=implementation,
        attributes={"scale": factor},
        residuals={"probabilities": (rows.dtype, letters)},
        obstacle=cuda.obstacle(rows.shape),
    )
    return results["y"].reshape(scores.shape)


def _check_mask(check: Arguments, value: ArrayLike, shape: tuple[int, ...]) -> Array:
    mask = check.array("mask", value)
    if jnp.issubdtype(mask.dtype, jnp.integer):
        check.fail(f"mask has dtype {mask.dtype}. Pass mask != 0 to keep elements, or floats to add them.", TypeError)
    return _broadcastable(check, "mask", mask if mask.dtype == np.bool_ else check.floating("mask", mask), "x", shape)


def _broadcastable(check: Arguments, name: str, value: Array, target: str, shape: tuple[int, ...]) -> Array:
    if value.ndim > len(shape) or any(m not in (1, n) for m, n in zip(value.shape[::-1], shape[::-1], strict=False)):
        check.fail(f"{name} has shape {value.shape}, but must broadcast to {target}, {shape}.")
    return value
