"""The signature and checks of `gated_norm`, and its twin for meshes that divide a group."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.primitive import run
from jax_ssm._core.sharding import like
from jax_ssm._core.signature import leading_letters
from jax_ssm._ops.gated_norm import cuda, xla

GATED_NORM = Op("gated_norm", xla.forward, cuda.forward, cuda.backward)


def gated_norm(
    x: Float[ArrayLike, "*rows d"],
    z: Float[ArrayLike, "*rows d"],
    scale: Float[ArrayLike, " d"],
    *,
    num_groups: int = 1,
    epsilon: float = 1e-5,
    norm_before_gate: bool = False,
    implementation: Implementation = None,
) -> Float[Array, "*rows d"]:
    """`rms_norm(x · silu(z)) · scale` or, with `norm_before_gate`, `rms_norm(x) · scale · silu(z)`, in `x`'s dtype.

    Each of `num_groups` runs of features is normalised apart. Rows and whole groups shard. Where a mesh divides a
    group, call `plain_gated_norm`.
    """
    check = Arguments("gated_norm")
    inputs, gates, scales = _check(check, x, z, scale, num_groups)
    # The kernels sum the gradient of scale apart for each index of b, so b should not be the only axis of rows.
    rows = (1,) * (3 - inputs.ndim) + inputs.shape[:-1]
    features = (num_groups, scales.size // num_groups)
    letters = leading_letters(len(rows))
    results = run(
        GATED_NORM,
        {
            "x": (inputs.reshape(rows + features), letters + "hn"),
            "z": (gates.reshape(rows + features), letters + "hn"),
            "scale": (scales.reshape(features), "hn"),
        },
        {"y": (inputs.dtype, letters + "hn")},
        split=letters + "h",
        implementation=implementation,
        attributes={
            "epsilon": check.real("epsilon", epsilon),
            "norm_before_gate": check.flag("norm_before_gate", norm_before_gate),
        },
        obstacle=cuda.obstacle(features[1]),
    )
    return results["y"].reshape(inputs.shape)


def plain_gated_norm(
    x: Float[ArrayLike, "*rows d"],
    z: Float[ArrayLike, "*rows d"],
    scale: Float[ArrayLike, " d"],
    *,
    num_groups: int = 1,
    epsilon: float = 1e-5,
    norm_before_gate: bool = False,
) -> Float[Array, "*rows d"]:
    """`gated_norm` for any sharding of the features. It never reshapes them, so only the groups' sums cross devices."""
    inputs, gates, scales = _check(Arguments("gated_norm"), x, z, scale, num_groups)
    size = scales.size // num_groups
    member = like(jnp.arange(scales.size), jax.typeof(scales))[None] // size == jnp.arange(num_groups)[:, None]

    def group_mean(values: Array) -> Array:
        sums = jnp.where(member, values[..., None, :], 0).sum(axis=-1, keepdims=True)
        return (sums[..., 0, :] if num_groups == 1 else jnp.where(member, sums, 0).sum(axis=-2)) / size

    return xla.normalize(inputs, gates, scales, group_mean, epsilon, norm_before_gate)


def _check(check: Arguments, x: ArrayLike, z: ArrayLike, scale: ArrayLike, groups: int) -> tuple[Array, Array, Array]:
    inputs, gates, scales = check.floating("x", x), check.floating("z", z), check.floating("scale", scale, "d")
    check.nonempty("scale", "d")
    if inputs.shape[-1:] != scales.shape:
        check.fail(f"x has shape {inputs.shape}, but must end with the {scales.size} features of scale.")
    if gates.shape != inputs.shape:
        check.fail(f"z has shape {gates.shape}, but must have that of x, {inputs.shape}.")
    if scales.size % check.integer("num_groups", groups, minimum=1):
        check.fail(f"num_groups is {groups}, but must divide the {scales.size} features.")
    return inputs, gates, scales
