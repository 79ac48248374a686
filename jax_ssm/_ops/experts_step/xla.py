"""`experts_step` in `jax.numpy`."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._ops.expert_activation.xla import activate
from jax_ssm._ops.project.xla import add_residual, gate_and_normalize
from jax_ssm._ops.route.xla import Rule, choose, weigh

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class Settings(NamedTuple):
    rule: Rule
    gated: bool
    epsilon: float
    offset: float
    dtype: np.dtype  # of the output, before the residual
    multiplier: float  # of the output, as it is added to the residual


def forward(*, x: Array, settings: Settings, residual: Array | None = None, **weights: Array) -> Arrays:
    def product(x: Array, name: str) -> Array:
        return _einsum("ti,io->to", x, weights[name].astype(jnp.float32)) if name in weights else x

    rows, norm = lax.collapse(x, 0, 2), (weights.get("scale"), settings.epsilon, 1, settings.offset)
    rows = gate_and_normalize(rows, None, *norm, dtype=jnp.float32)
    logits = product(rows, "router")
    experts = choose(lax.stop_gradient(logits), weights.get("bias"), settings.rule)
    inward, outward = (weights[name][experts].astype(jnp.float32) for name in ("in_kernel", "out_kernel"))
    hidden = activate(_einsum("ti,tkio->tko", product(rows, "latent_in"), inward), settings.gated)
    hidden *= weigh(logits, experts, settings.rule)[..., None]
    y = product(_einsum("tki,tkio->to", hidden, outward), "latent_out")
    if "shared_up" in weights:
        up = product(rows, "shared_up")
        hidden = jax.nn.silu(product(rows, "shared_gate")) * up if settings.gated else activate(up, False)
        y += product(hidden * jax.nn.sigmoid(product(rows, "gate")) if "gate" in weights else hidden, "shared_out")
    return {"y": add_residual(y.astype(settings.dtype).reshape(x.shape), residual, settings.multiplier)}
