"""The signatures and checks of `delta_mixer_step` and `delta_layer_step`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jax_ssm._core.call import Arrays, Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.sequences.options import NO_OPTIONS
from jax_ssm._ops.delta_step import cuda, xla
from jax_ssm._ops.fused_step import MAX_TOKENS, Stepped, check_convolution, run_layer, run_mixer
from jax_ssm._ops.project.pair import Matrices

MIXER_STEP = Op("delta_mixer_step", xla.mixer, cuda.mixer)
LAYER_STEP = Op("delta_layer_step", xla.layer, cuda.layer)


class Weights(NamedTuple):
    """The parameters of `nn.GatedDeltaNet` that lie between its projections.

    Attributes:
      conv_kernels: For `v`, `k` and `q`: (k, h, p), (k, g, n) and (k, g, n).
      conv_biases: (h, p), (g, n) and (g, n).
    """

    A_log: Float[ArrayLike, " h"]
    dt_bias: Float[ArrayLike, " h"]
    norm_scale: Float[ArrayLike, " p"]
    conv_kernels: Sequence[ArrayLike]
    conv_biases: Sequence[ArrayLike] | None = None


def delta_mixer_step(
    v: Float[ArrayLike, "b t h p"],
    k: Float[ArrayLike, "b t g n"],
    q: Float[ArrayLike, "b t g n"],
    z: Float[ArrayLike, "b t h p"],
    a: Float[ArrayLike, "b t h"],
    b: Float[ArrayLike, "b t h"],
    weights: Weights,
    *,
    epsilon: float,
    negative_eigenvalues: bool,
    conv_state: Float[ArrayLike, "m k-1 h p+2*n"],
    ssm_state: Float[ArrayLike, "m h p n"],
    implementation: Implementation = None,
    **sequence_options: Any,
) -> Stepped:
    """All that `nn.GatedDeltaNet` does between its projections, in one launch, for up to `MAX_TOKENS` tokens a row.

    `k` and `q` are cast to the dtype of `v`, and `z` must be finite at padding. In `conv_state` each head has its last
    `v`, and its own copy of its group's last `k` and `q`. The sequence options apply to both states. Returns `y` and
    the two states.
    """
    check = Arguments("delta_mixer_step")
    values = check.floating("x", v, "bthp")
    arrays = {
        "x": values,
        "k": check.floating("k", k, "btgn").astype(values.dtype),
        "q": check.floating("q", q, "btgn").astype(values.dtype),
        "z": check.floating("z", z, "bthp"),
        "a": check.floating("a", a, "bth"),
        "b": check.floating("b", b, "bth"),
    }
    weight_arrays, attributes = _check(check, weights, epsilon, negative_eigenvalues)
    return run_mixer(
        MIXER_STEP,
        check,
        arrays | weight_arrays,
        attributes,
        conv_state=conv_state,
        ssm_state=ssm_state,
        implementation=implementation,
        **NO_OPTIONS | sequence_options,
    )


def delta_layer_step(
    x: Float[Array, "b t d"],
    inward: Matrices,
    outward: Matrices,
    weights: Weights,
    *,
    epsilon: float,
    negative_eigenvalues: bool,
    **options: Any,
) -> Stepped | None:
    """`project`, `delta_mixer_step` and `project` in one custom call, so that their kernels can overlap.

    `inward` gives `v`, `k`, `q`, `z`, `a` and `b`. The keywords are `residual` and those of `delta_mixer_step`.
    Returns `y` and the two states, or None if the call is not one for all three kernels.
    """
    check = Arguments("delta_layer_step")
    inputs = check.floating("x", x, "btd")
    arrays, attributes = _check(check, weights, epsilon, negative_eigenvalues)
    return run_layer(LAYER_STEP, check, {"x": inputs, **arrays}, attributes, inward, outward, "effehh", **options)


def _check(
    check: Arguments, weights: Weights, epsilon: float, negative_eigenvalues: bool
) -> tuple[Arrays, dict[str, xla.Rule]]:
    """The weights under their names as operands, and the attributes."""
    if check.sizes["t"] > MAX_TOKENS:
        check.fail(f"a row has {check.sizes['t']} tokens. Pass at most {MAX_TOKENS} at a time.")
    arrays = {
        **check_convolution(check, "xkq", weights.conv_kernels, weights.conv_biases),
        "A_log": check.floating("A_log", weights.A_log, "h"),
        "dt_bias": check.floating("dt_bias", weights.dt_bias, "h"),
        "norm_scale": check.floating("norm_scale", weights.norm_scale, "p"),
    }
    check.nonempty("k_kernel", "n")
    check.groups("k_kernel", of="x_kernel")
    doubles = check.flag("negative_eigenvalues", negative_eigenvalues)
    return arrays, {"rule": xla.Rule(check.sizes["n"] ** -0.5, check.real("epsilon", epsilon), doubles)}
