"""The signature and checks of `gated_norm`, and its twin for meshes that divide a group."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jax_ssm._core.call import Arrays, Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.primitive import run
from jax_ssm._core.sharding import like, vary_alike
from jax_ssm._core.signature import leading_letters
from jax_ssm._ops.gated_norm import cuda, xla

GATED_NORM = Op("gated_norm", xla.forward, cuda.forward, cuda.backward)
WITH_GRADIENTS = Op("gated_norm_with_gradients", xla.with_gradients, cuda.with_gradients)

Affine = Callable[[Array, Any], Array]


class Settings(NamedTuple):
    num_groups: int
    epsilon: float
    norm_before_gate: bool
    implementation: Implementation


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
    epsilon, before = check.real("epsilon", epsilon), check.flag("norm_before_gate", norm_before_gate)
    return _run(Settings(num_groups, epsilon, before, implementation), inputs, gates, scales)["y"]


def gated_norm_then(affine: Affine, settings: Settings, x: Array, z: Array, scale: Array, weights: Any) -> Array:
    """`affine(gated_norm(x, z, scale), weights)`, for arguments that have been checked. It has only a reverse mode.

    The gradient of `weights` needs the norm's result. The norm's backward kernel writes that again, so it is neither
    kept nor recomputed by a pass of its own. `affine` must be affine in its first argument, and close over no array.
    """
    return _norm_then(affine, settings, *vary_alike((x, z, scale, weights)))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _norm_then(affine: Affine, settings: Settings, x: Array, z: Array, scale: Array, weights: Any) -> Array:
    return affine(_run(settings, x, z, scale)["y"], weights)


def _norm_then_forward(affine: Affine, settings: Settings, *operands: Any) -> tuple[Array, tuple[Any, ...]]:
    return _norm_then(affine, settings, *operands), operands


def _norm_then_backward(affine: Affine, settings: Settings, operands: tuple[Any, ...], d_out: Array) -> tuple[Any, ...]:
    x, z, scale, weights = operands
    [d_y] = jax.vjp(lambda y: affine(y, weights), x)[1](d_out)  # the same at any point that has the type of y
    found = _run(settings, x, z, scale, d_y)
    [d_weights] = jax.vjp(partial(affine, found["y"]), weights)[1](d_out)
    given = {"x": x, "z": z, "scale": scale}
    return *(like(found[f"{name}_gradient"], jax.typeof(value)) for name, value in given.items()), d_weights


_norm_then.defvjp(_norm_then_forward, _norm_then_backward)


def _run(settings: Settings, x: Array, z: Array, scale: Array, seed: Array | None = None) -> Arrays:
    """The result "y" and, with a cotangent `seed`, the operands' gradients."""
    # The kernels sum the gradient of scale apart for each index of b, so b should not be the only axis of rows.
    rows = (1,) * (3 - x.ndim) + x.shape[:-1]
    features = (settings.num_groups, scale.size // settings.num_groups)
    letters = leading_letters(len(rows))
    operands = {
        "x": (x.reshape(rows + features), letters + "hn"),
        "z": (z.reshape(rows + features), letters + "hn"),
        "scale": (scale.reshape(features), "hn"),
    }
    gradients = {} if seed is None else {f"{name}_gradient": (y.dtype, axes) for name, (y, axes) in operands.items()}
    results = run(
        GATED_NORM if seed is None else WITH_GRADIENTS,
        operands | {"seed": (None if seed is None else seed.reshape(rows + features), letters + "hn")},
        {"y": (x.dtype, letters + "hn")} | gradients,
        split=letters + "h",
        implementation=settings.implementation,
        attributes={"epsilon": settings.epsilon, "norm_before_gate": settings.norm_before_gate},
        obstacle=cuda.obstacle(features[1]),
    )
    return {name: y.reshape(scale.shape if name == "scale_gradient" else x.shape) for name, y in results.items()}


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
