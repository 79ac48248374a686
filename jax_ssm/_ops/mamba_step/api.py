"""The signature and checks of `mamba_layer_step`."""

from typing import Any, NamedTuple

from jax import Array
from jaxtyping import Float

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.sequences.options import check_sequences
from jax_ssm._ops.fused_step import Stepped, layer_recurrence, run_with_window
from jax_ssm._ops.mamba_step import cuda, xla
from jax_ssm._ops.project.api import Residual
from jax_ssm._ops.project.pair import Matrices, check_pair

MAMBA_LAYER_STEP = Op("mamba_layer_step", xla.layer, cuda.layer)

_LETTERS = {
    "conv_kernel": "ke",
    "conv_bias": "e",
    "x_proj": "ef",
    "dt_proj": "re",
    "A_log": "en",
    "D": "e",
    "dt_bias": "e",
    **dict(zip(xla.SCALES, "rnn", strict=True)),
}


class Weights(NamedTuple):
    """Those between the two projections, for `e` channels. The two matrices have the projections' dtype."""

    conv_kernel: Float[Array, "k e"]
    conv_bias: Float[Array, " e"] | None
    x_proj: Float[Array, "e r+2*n"]
    dt_proj: Float[Array, "r e"]
    A_log: Float[Array, "e n"]
    D: Float[Array, " e"]
    dt_bias: Float[Array, " e"]
    dt_scale: Float[Array, " r"] | None = None
    B_scale: Float[Array, " n"] | None = None
    C_scale: Float[Array, " n"] | None = None


def mamba_layer_step(
    x: Float[Array, "b t d"],
    inward: Matrices,
    outward: Matrices,
    weights: Weights,
    *,
    epsilon: float | None,
    residual: Array | Residual | None,
    conv_state: Float[Array, "m k-1 e"],
    ssm_state: Float[Array, "m e n"],
    implementation: Implementation,
    **sequence_options: Any,
) -> Stepped | None:
    """A Mamba-1 layer on one token of each of a few rows, in one custom call, so that its kernels can overlap.

    `inward` gives the convolution's input and the gate. With an `epsilon`, `dt`, `B` and `C` each pass an RMS norm.
    Returns `y` and the two states, or None if the call is not one for the kernels.
    """
    check = Arguments("mamba_layer_step")
    arrays = {"x": check.floating("x", x, "btd")}
    arrays |= {name: check.floating(name, w, _LETTERS[name]) for name, w in weights._asdict().items() if w is not None}
    if check.sizes["f"] != check.sizes["r"] + 2 * check.sizes["n"]:
        check.fail(f"x_proj has shape {weights.x_proj.shape}, but must have a column for each of dt, B and C.")
    sequences = check_sequences(check, "en", state=ssm_state, **sequence_options)
    check.sizes["j"] = check.sizes["k"] - 1
    window = check.floating("conv_state", conv_state, check.letters["state"][0] + "je")
    if check.sizes["t"] != 1 or sequences.offsets is not None or not cuda.serves(arrays):
        return None
    both = check_pair(check, arrays, inward, outward, "ee", residual, implementation, window)
    if both is None:
        return None
    recurrence = layer_recurrence(MAMBA_LAYER_STEP, both, (ssm_state.dtype, "en"), implementation, {"epsilon": epsilon})
    return run_with_window(recurrence, sequences, (window, "je"))
