"""`mamba_layer_step` in `jax.numpy`."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._ops.conv import xla as conv
from jax_ssm._ops.project import xla as project
from jax_ssm._ops.project.pair import between, named
from jax_ssm._ops.project.products import products
from jax_ssm._ops.scan import xla as scan
from jax_ssm._ops.step_size import StepSize

SOFTPLUS = StepSize(True, -math.inf, math.inf)
SCALES = ("dt_scale", "B_scale", "C_scale")


def layer(*, x: Array, inward: project.Settings, outward: project.Settings, **arguments: Any) -> Arrays:
    x, z = project.forward(x=x, settings=inward, **named("in_", arguments)).values()
    results = _mix(x=x, z=z, **between(arguments))
    return results | {"y": project.forward(x=results["y"], settings=outward, **named("out_", arguments))["y0"]}


def _mix(
    *,
    x: Array,
    z: Array,
    conv_kernel: Array,
    x_proj: Array,
    dt_proj: Array,
    A_log: Array,
    D: Array,
    dt_bias: Array,
    state: Array,
    conv_state: Array,
    epsilon: float | None,
    conv_bias: Array | None = None,
    **options: Any,
) -> Arrays:
    """`options` are the sequence options and the `SCALES`."""
    scales = [options.pop(name, None) for name in SCALES]
    convolved = conv.forward(x=x, weight=conv_kernel, bias=conv_bias, silu=True, start=0, state=conv_state, **options)
    x, rank, wide = convolved["y"], len(dt_proj), at_least_float32(x.dtype)
    parts = jnp.split(products(x, [x_proj], x.dtype)[0], [rank, rank + A_log.shape[1]], axis=-1)
    if epsilon is not None:
        normalized = (project.rms_norm(y.astype(wide), scale, epsilon) for y, scale in zip(parts, scales, strict=True))
        parts = [y.astype(x.dtype) for y in normalized]
    [dt], B, C = products(parts[0], [dt_proj], x.dtype), *parts[1:]
    A = -jnp.exp(A_log.astype(at_least_float32(A_log.dtype)))
    results = scan.forward(
        x=x, dt=dt, A=A, B=B, C=C, D=D, z=z, dt_bias=dt_bias, step_size=SOFTPLUS, state=state, **options
    )
    return results | {"conv_state": convolved["state"]}
