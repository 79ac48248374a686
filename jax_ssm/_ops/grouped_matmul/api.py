"""The signature and checks of `grouped_matmul`."""

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.primitive import run
from jax_ssm._ops.grouped_matmul import cuda, xla

GROUPED_MATMUL = Op(
    "grouped_matmul",
    xla.forward,
    cuda.forward,
    cuda.backward,
    xla_backward=xla.backward,
    derives_on_xla=True,
    communicates=True,
)


def grouped_matmul(
    x: Float[ArrayLike, "rows in"],
    weights: Float[ArrayLike, "e in out"],
    group_sizes: Int[ArrayLike, " e"],
    *,
    implementation: Implementation = None,
) -> Float[Array, "rows out"]:
    """Multiplies each group of consecutive rows by its own matrix, as `jax.lax.ragged_dot` does:

        y[start : start + group_sizes[i]] = x[start : start + group_sizes[i]] @ weights[i]

    where `start` is the sum of the sizes before the i-th. The cost follows the rows, not the rows times the groups.

    Args:
      x: The rows, sorted by group. The products take their operands in its dtype, and sum in float32.
      weights: A matrix for each group, in any floating dtype. An empty group's matrix is not read.
      group_sizes: A negative size counts as 0, and groups stop at the last row. Rows past the last group give 0 and
        zero gradients, whatever they hold.
      implementation: "cuda", "xla" or None.

    Returns:
      The products, in the dtype of `x`.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm
      >>> x, weights = jnp.ones((4, 1)), jnp.array([[[1.0]], [[2.0]], [[3.0]]])
      >>> jax_ssm.grouped_matmul(x, weights, jnp.array([2, 0, 1])).ravel().tolist()
      [1.0, 1.0, 3.0, 0.0]
    """
    check = Arguments("grouped_matmul", {"r": "rows", "i": "in", "o": "out"})
    rows, matrices = check.floating("x", x, "ri"), check.floating("weights", weights, "eio")
    check.nonempty("weights", "e")
    sizes = check.indices("group_sizes", group_sizes, "e")
    operands = {"x": (rows, "ri"), "weights": (matrices.astype(rows.dtype), "eio"), "group_sizes": (sizes, "e")}
    return run(GROUPED_MATMUL, operands, {"y": (rows.dtype, "ro")}, split="rio", implementation=implementation)["y"]
