"""Rotary position embeddings."""

import math
from dataclasses import KW_ONLY, dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rope:
    """Turns pairs of a head's first `dim` features by `position · frequencies` (Su and others, 2021). A pytree.

    Attributes:
      dim: How many features turn; even, and static.
      base: Gives the default frequencies, `base ** (-2i / dim)`; static.
      interleaved: Whether pairs are `(2i, 2i + 1)` and not `(i, i + dim / 2)`; static.
      frequencies: `(dim / 2,)`. The angle is their float32 product with the position, so 0 leaves a pair unturned.
      cos: With `sin`, a table `(max_positions, dim / 2)` in place of frequencies. A position outside it gives NaN.
      sin: See `cos`.
      scale: Multiplies the first `dim` features, as YaRN's attention factor does; static.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm
      >>> x = jnp.array([1.0, 0.0]).reshape(1, 1, 1, 2)
      >>> [round(value, 4) for value in jax_ssm.Rope(2)(x, jnp.array([[1]])).ravel().tolist()]
      [0.5403, 0.8415]
    """

    dim: int = field(metadata={"static": True})
    _: KW_ONLY
    base: float = field(default=10000.0, metadata={"static": True})
    interleaved: bool = field(default=False, metadata={"static": True})
    frequencies: Float[ArrayLike, " f"] | None = None
    cos: Float[ArrayLike, "m f"] | None = None
    sin: Float[ArrayLike, "m f"] | None = None
    scale: float = field(default=1.0, metadata={"static": True})

    def __call__(self, x: Float[ArrayLike, "b t h p"], positions: Int[ArrayLike, "b t"]) -> Float[Array, "b t h p"]:
        """Rotates `x`, in its dtype. `positions` may also be `(t,)` or `(1, t)`."""
        check = Arguments("Rope")
        check.sizes["1"] = 1
        inputs = check.floating("x", x, "bthp")
        places = jnp.atleast_2d(check.indices("positions", positions, "bt", "1t", "t"))
        angles = check_rope(check, self)
        return rotate(inputs, places, interleaved=self.interleaved, scale=float(self.scale), **angles)


def check_rope(check: Arguments, rope: Rope) -> dict[str, Array]:
    """Checks `rope` against the head size `p` in `check`. Returns its frequencies, or its two tables, by name."""
    if not isinstance(rope, Rope):
        check.fail(f"rope is of type {type(rope).__name__}. Pass a jax_ssm.Rope.", TypeError)
    dim = check.integer("rope.dim", rope.dim, minimum=2)
    if dim % 2 or dim > check.sizes["p"]:
        check.fail(f"rope.dim is {dim}, but must be even and at most the head size, {check.sizes['p']}.")
    check.flag("rope.interleaved", rope.interleaved)
    if not 0 < (scale := check.real("rope.scale", rope.scale)) < math.inf:
        check.fail(f"rope.scale is {scale}, but must be positive and finite.")
    check.sizes["r"] = dim // 2
    check.names |= {"r": "dim/2", "m": "max_positions"}
    if rope.cos is not None or rope.sin is not None:
        if rope.cos is None or rope.sin is None or rope.frequencies is not None:
            check.fail("rope has one table without the other, or frequencies too. Pass cos and sin, or frequencies.")
        tables = {"cos": check.floating("rope.cos", rope.cos, "mr"), "sin": check.floating("rope.sin", rope.sin, "mr")}
        check.nonempty("rope.cos", "m")
        return tables
    if rope.frequencies is not None:
        return {"frequencies": check.floating("rope.frequencies", rope.frequencies, "r").astype(jnp.float32)}
    if not (base := check.real("rope.base", rope.base)) > 0:
        check.fail(f"rope.base is {base}, but must be positive.")
    return {"frequencies": jnp.asarray((base ** (-np.arange(0, dim, 2) / dim)).astype(np.float32))}


def rotate(
    x: Array,
    positions: Array,
    *,
    interleaved: bool,
    scale: float,
    frequencies: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
) -> Array:
    """Rotates `x`, `(b, t, heads, p)`, by what `check_rope` returned."""
    wide = at_least_float32(x.dtype)
    if cos is None or sin is None:
        assert frequencies is not None
        angles = (positions.astype(jnp.float32)[..., None] * frequencies[None, None]).astype(wide)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
    else:
        cos, sin = _look_up(cos, positions).astype(wide), _look_up(sin, positions).astype(wide)
    cos, sin, half = scale * cos[:, :, None], scale * sin[:, :, None], cos.shape[-1]
    turning = x[..., : 2 * half].astype(wide)
    first, second = (turning[..., ::2], turning[..., 1::2]) if interleaved else jnp.split(turning, 2, axis=-1)
    pairs = jnp.stack([first * cos - second * sin, second * cos + first * sin], axis=-1 if interleaved else -2)
    return jnp.concatenate([pairs.reshape(turning.shape).astype(x.dtype), x[..., 2 * half :]], axis=-1)


def _look_up(table: Array, positions: Array) -> Array:
    sharding = jax.typeof(positions).sharding
    return table.at[positions].get(
        mode="fill",
        fill_value=jnp.nan,
        wrap_negative_indices=False,
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
    )
