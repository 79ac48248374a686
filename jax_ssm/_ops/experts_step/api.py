"""The signature of `experts_step`."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.dtypes import widest
from jax_ssm._core.primitive import run
from jax_ssm._core.sharding import spans_devices
from jax_ssm._ops.experts_step import cuda, xla
from jax_ssm._ops.project.api import Norm, Residual, split_residual
from jax_ssm._ops.route.xla import Rule

EXPERTS_STEP = Op("experts_step", xla.forward, cuda.forward, derives_on_xla=True)

# `w` is the routed experts' width, `h` their inner width, and `f` the shared expert's.
_LETTERS = {
    "x": "btd",
    "residual": "btd",
    "scale": "d",
    "router": "de",
    "bias": "e",  # float32
    "in_kernel": "ewc",
    "out_kernel": "ehw",
    "latent_in": "dw",
    "latent_out": "wd",
    "gate": "d1",  # of the sigmoid on the shared expert
    "shared_gate": "df",
    "shared_up": "df",
    "shared_out": "fd",
    "upcoming": "yz",  # as in `Batch`; it changes no result
}


def experts_step(
    x: Float[Array, "b t d"],
    weights: Mapping[str, Array | None],
    rule: Rule,
    *,
    gated: bool,
    norm: Norm | None,
    residual: Array | Residual | None,
    dtype: DTypeLike,
    implementation: Implementation,
) -> Float[Array, "b t d"] | None:
    """`residual + experts(norm(x))`, as `nn.Experts` defines it. None if the kernels are not made for the call.

    `weights` are named as in `_LETTERS`. They are read in whatever dtype they have, since a cast would read every
    expert. All sums are float32, and only the experts' total is rounded to `dtype`.
    """
    stream, multiplier = split_residual(residual)
    given = {"x": x, "residual": stream, "scale": None if norm is None else jnp.asarray(norm.scale), **weights}
    operands = {name: value for name, value in given.items() if value is not None}
    epsilon, offset = (0.0, 0.0) if norm is None else (float(norm.epsilon), float(norm.offset))
    settings = xla.Settings(rule, gated, epsilon, offset, jnp.dtype(dtype), float(multiplier))
    if implementation == "xla" or (norm and norm.groups > 1) or spans_devices(list(operands.values())):
        return None
    if not cuda.serves(operands, settings):
        return None
    return run(
        EXPERTS_STEP,
        {name: (value, _LETTERS[name]) for name, value in operands.items()},
        {"y": (widest(dtype, stream), "btd")},
        split="b",
        attributes={"settings": settings},
        implementation=implementation,
    )["y"]
