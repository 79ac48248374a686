"""The signature of `expert_activation`."""

from jax import Array
from jaxtyping import Float, Int

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.primitive import run
from jax_ssm._ops.expert_activation import cuda, xla

EXPERT_ACTIVATION = Op("expert_activation", xla.forward, cuda.forward, cuda.backward, derives_on_xla=True)


def expert_activation(
    x: Float[Array, "r c"],
    weights: Float[Array, "t k"],
    places: Int[Array, "t k"],
    *,
    gated: bool,
    implementation: Implementation,
) -> Float[Array, "r h"]:
    """`y[places[i, j]] = weights[i, j] · f(x[places[i, j]])`, where `places` is a permutation of the rows.

    If `gated`, `f(x)` is `silu(x[0::2]) · x[1::2]`, and otherwise `relu(x)²`. `weights` is at least float32.
    """
    return run(
        EXPERT_ACTIVATION,
        {"x": (x, "rc"), "weights": (weights, "tk"), "places": (places, "tk")},
        {"y": (x.dtype, "rh")},
        split="",
        sizes={"h": x.shape[1] // (1 + gated)},
        attributes={"gated": gated},
        implementation=implementation,
    )["y"]
