"""The signature of `route`, and the derivative of its weights."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Bool, Float, Int

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.primitive import run
from jax_ssm._ops.route import cuda, xla
from jax_ssm._ops.route.xla import Rule

ROUTE = Op("route", xla.forward, cuda.forward)
# Only its derivative is ever bound, since `ROUTE` gives the weights themselves.
WEIGH = Op("route_weights", xla.weights, cuda.forward, cuda.backward, derives_on_xla=True)


class Routes(NamedTuple):
    """The `k` choices of each of `t` tokens.

    Attributes:
      weights: What multiplies the chosen expert's output.
      places: A permutation: each choice's row, once they are sorted by expert and then by token. Padding comes last.
      sizes: The rows of each expert.
    """

    weights: Float[Array, "t k"]
    places: Int[Array, "t k"]
    sizes: Int[Array, " e"]


def route(
    logits: Float[Array, "t e"],
    bias: Float[Array, " e"] | None,
    real: Bool[Array, " t"] | None,
    rule: Rule,
    *,
    name: str,
    implementation: Implementation,
) -> Routes:
    """Routes one device's tokens. `logits` and `bias` are at least float32, and `name` is for `jax.checkpoint`."""
    logits_only, bias = lax.stop_gradient((logits, bias))
    results = run(
        ROUTE,
        {"logits": (logits_only, "te"), "bias": (bias, "e"), "real": (real, "t")},
        {
            "experts": (jnp.int32, "tk"),
            "weights": (logits.dtype, "tk"),
            "places": (jnp.int32, "tk"),
            "sizes": (jnp.int32, "e"),
        },
        split="",
        sizes={"k": rule.top_k},
        attributes={"rule": rule},
        obstacle=cuda.obstacle(logits.shape[1], rule),
        implementation=implementation,
    )
    experts, weights, places, sizes = (checkpoint_name(x, name) for x in results.values())
    return Routes(_as_function_of_logits(rule, implementation, logits, experts, weights), places, sizes)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _as_function_of_logits(
    rule: Rule, implementation: Implementation, logits: Array, experts: Array, weights: Array
) -> Array:
    """`weights`, with a derivative that does not choose the experts again."""
    return weights


@_as_function_of_logits.defjvp
def _weights_jvp(
    rule: Rule, implementation: Implementation, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    logits, experts, _ = primals
    derived = run(
        WEIGH,
        {"logits": (logits, "te"), "experts": (experts, "tk"), "d_logits": (tangents[0], "te")},
        {"d_weights": (logits.dtype, "tk")},
        split="",
        attributes={"rule": rule},
        obstacle=cuda.obstacle(logits.shape[1], rule),
        implementation=implementation,
        linear=True,
    )
    return _as_function_of_logits(rule, implementation, *primals), derived["d_weights"]
