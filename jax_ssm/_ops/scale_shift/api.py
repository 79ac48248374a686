"""The signature and checks of `scale_shift`."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Real

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.primitive import run
from jax_ssm._core.signature import leading_letters
from jax_ssm._ops.scale_shift import cuda, xla

SCALE_SHIFT = Op("scale_shift", xla.forward, cuda.forward)


def scale_shift(
    x: Float[ArrayLike, "*shape"],
    scale: Real[ArrayLike, ""],
    shift: Real[ArrayLike, ""] = 0.0,
    *,
    implementation: Implementation = None,
) -> Float[Array, "*shape"]:
    """`x · scale + shift`, computed in float32 and returned in the dtype of `x`.

    Args:
      x: Of any shape, in float32, bfloat16 or float16.
      scale: A scalar, which may be traced.
      shift: Likewise.
      implementation: "cuda", or "xla" or None for XLA, which can fuse the op into its neighbours.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm
      >>> jax_ssm.scale_shift(jnp.arange(3.0), 2, 0.5).tolist()
      [0.5, 2.5, 4.5]
    """
    check = Arguments("scale_shift")
    inputs = check.floating("x", x)

    def scalar(name: str, value: ArrayLike) -> tuple[Array, str]:
        number = check.shaped(name, check.array(name, value), "")
        if not jnp.isdtype(number.dtype, ("integral", "real floating")):
            check.fail(f"{name} has dtype {number.dtype}, but must be a real number.", TypeError)
        return number.astype(at_least_float32(inputs.dtype)), ""

    letters = leading_letters(inputs.ndim)
    results = run(
        SCALE_SHIFT,
        {"x": (inputs, letters), "scale": scalar("scale", scale), "shift": scalar("shift", shift)},
        {"y": (inputs.dtype, letters)},
        split=letters,
        implementation="xla" if implementation is None else implementation,
    )
    return results["y"]
