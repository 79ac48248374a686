"""`delta_mixer_step` and `delta_layer_step` in `jax.numpy`. The values are named `x`, as in every recurrence."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import widest
from jax_ssm._ops.delta import xla as delta
from jax_ssm._ops.fused_step import convolve
from jax_ssm._ops.gated_norm import xla as gated_norm
from jax_ssm._ops.project import xla as project
from jax_ssm._ops.project.pair import between, named


class Rule(NamedTuple):
    """The mixer's static settings."""

    scale: float
    epsilon: float
    negative_eigenvalues: bool


def gates(a: Array, b: Array, A_log: Array, dt_bias: Array, negative_eigenvalues: bool) -> tuple[Array, Array]:
    """`log_decay` and `beta`, in at least float32."""
    dtype = widest(jnp.float32, a, A_log)
    rate, bias = (x.astype(dtype)[None, None] for x in (A_log, dt_bias))
    beta = jax.nn.sigmoid(b.astype(dtype))
    return -jnp.exp(rate) * jax.nn.softplus(a.astype(dtype) + bias), 2 * beta if negative_eigenvalues else beta


def mixer(
    *,
    z: Array,
    a: Array,
    b: Array,
    A_log: Array,
    dt_bias: Array,
    norm_scale: Array,
    conv_state: Array,
    state: Array,
    rule: Rule,
    **arguments: Any,
) -> Arrays:
    """The convolution, the rule and the gated norm, with `k` and `q` repeated for each head."""
    (v, k, q), conv_state, options = convolve("xkq", conv_state, **arguments)
    log_decay, beta = gates(a, b, A_log, dt_bias, rule.negative_eigenvalues)
    results = delta.forward(
        x=v, q=q, k=k, log_decay=log_decay, beta=beta, scale=rule.scale, normalize=True, state=state, **options
    )
    y = gated_norm.forward(x=results["y"], z=z, scale=norm_scale, epsilon=rule.epsilon, norm_before_gate=True)
    return results | y | {"conv_state": conv_state}


def layer(
    *,
    x: Array,
    inward: project.Settings,
    outward: project.Settings,
    mix: Callable[..., Arrays] = mixer,
    **arguments: Any,
) -> Arrays:
    parts = project.forward(x=x, settings=inward, **named("in_", arguments)).values()
    shapes = mixer_shapes(x, arguments)
    tokens = {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
    results = mix(**tokens, **between(arguments))
    y = project.forward(x=lax.collapse(results["y"], 2, 4), settings=outward, **named("out_", arguments))["y0"]
    return results | {"y": y}


def mixer_shapes(x: Array, operands: Arrays) -> dict[str, tuple[int, ...]]:
    """Of what the input projections give the mixer, in their order."""
    shapes = {name: operands[f"{name}_kernel"].shape[1:] for name in "xkq"}
    shapes |= {"z": shapes["x"], "a": shapes["x"][:1], "b": shapes["x"][:1]}
    return {name: (*x.shape[:2], *shape) for name, shape in shapes.items()}
