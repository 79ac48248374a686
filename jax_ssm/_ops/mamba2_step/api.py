"""The signatures and checks of `mixer_step` and `layer_step`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import widest
from jax_ssm._core.sequences.options import Recurrence, Slots, check_sequences
from jax_ssm._ops.mamba2_step import cuda, xla
from jax_ssm._ops.project.api import Norm, check_settings
from jax_ssm._ops.project.products import spans_devices
from jax_ssm._ops.step_size import check_step_size

MIXER_STEP = Op("mixer_step", xla.mixer, cuda.mixer)
LAYER_STEP = Op("layer_step", xla.layer, cuda.layer)

MAX_TOKENS = 16  # past this, the chunked kernels of the two ops are faster

_PARTS = {"x": "hp", "B": "gn", "C": "gn"}  # what is convolved, and its axes


def mixer_step(
    x: Float[ArrayLike, "b t h p"],
    dt: Float[ArrayLike, "b t h"],
    A_log: Float[ArrayLike, " h"],
    B: Float[ArrayLike, "b t g n"],
    C: Float[ArrayLike, "b t g n"],
    *,
    conv_kernels: Sequence[ArrayLike],
    conv_biases: Sequence[ArrayLike] | None = None,
    D: Float[ArrayLike, " h"] | Float[ArrayLike, "h p"] | None = None,
    dt_bias: Float[ArrayLike, " h"] | None = None,
    dt_limit: tuple[float, float] | None = None,
    conv_state: Float[ArrayLike, "m k-1 h p+2*n"],
    ssm_state: Float[ArrayLike, "m h p n"],
    reset: Bool[ArrayLike, " s"] | None = None,
    lengths: Int[ArrayLike, " b"] | None = None,
    segment_ids: Int[ArrayLike, "b t"] | None = None,
    offsets: Int[ArrayLike, " s+1"] | None = None,
    slots: Slots | None = None,
    reverse: bool = False,
    implementation: Implementation = None,
) -> tuple[Float[Array, "b t h p"], Float[Array, "m k-1 h p+2*n"], Float[Array, "m h p n"]]:
    """`causal_conv1d` with SiLU on `x`, `B` and `C`, and then `ssd` with softplus, in one launch.

    It walks the tokens one by one, so it is right for any `t` and fast up to `MAX_TOKENS`. The arguments not listed are
    those of `ssd`, and the sequence options apply to both states. `B` and `C` are cast to the dtype of `x`.

    Args:
      A_log: The decay rates are `-exp(A_log)`. Computing them outside would cost a launch.
      conv_kernels: The weights for `x`, `B` and `C`: (k, h, p), (k, g, n) and (k, g, n).
      conv_biases: Their biases: (h, p), (g, n) and (g, n).
      conv_state: Each head's last inputs: its `x`, and its own copy of its group's `B` and `C`. With the copies the
        state shards on heads, and no head overwrites what another has yet to read.
      ssm_state: The state of the scan.

    Returns:
      `y` and the two states.
    """
    check = Arguments("mixer_step")
    inputs = check.floating("x", x, "bthp")
    arrays = {
        "x": inputs,
        "dt": check.floating("dt", dt, "bth"),
        "B": check.floating("B", B, "btgn").astype(inputs.dtype),
        "C": check.floating("C", C, "btgn").astype(inputs.dtype),
        **_check_weights(check, A_log, conv_kernels, conv_biases, D, dt_bias),
    }
    check.nonempty("x", "hp")
    check.nonempty("B", "n")
    check.nonempty("x_kernel", "k")
    check.groups("B", of=f"x {inputs.shape}")
    sequences = check_sequences(
        check,
        "hpn",
        state=check.floating("ssm_state", ssm_state),
        reset=reset,
        lengths=lengths,
        segment_ids=segment_ids,
        offsets=offsets,
        slots=slots,
        reverse=reverse,
    )
    window = _check_window(check, conv_state, check.letters["state"][0])
    recurrence = Recurrence(
        MIXER_STEP,
        {name: (value, check.letters[name]) for name, value in arrays.items()},
        y="bthp",
        state=(inputs.dtype, "hpn"),
        implementation=implementation,
        attributes={"step_size": check_step_size(check, True, dt_limit)},
        obstacle=cuda.obstacle(check.sizes),
    )
    results = recurrence.with_states(sequences, {"conv_state": (window, "jhw")})
    return results["y"], results["conv_state"], results["state"]


class Matrices(NamedTuple):
    """The weights of one call of `project`."""

    kernels: Sequence[Array]
    biases: Sequence[Array | None]
    norm: Norm | None


def layer_step(
    x: Float[Array, "b t d"],
    inward: Matrices,
    outward: Matrices,
    *,
    residual: Float[Array, "b t d"] | None,
    A_log: Float[ArrayLike, " h"],
    conv_kernels: Sequence[ArrayLike],
    conv_biases: Sequence[ArrayLike] | None,
    D: Float[ArrayLike, " h"] | None,
    dt_bias: Float[ArrayLike, " h"] | None,
    dt_limit: tuple[float, float] | None,
    conv_state: Float[Array, "m k-1 h p+2*n"],
    ssm_state: Float[Array, "m h p n"],
    implementation: Implementation,
    **sequence_options: Any,
) -> tuple[Float[Array, "b t d"], Float[Array, "m k-1 h p+2*n"], Float[Array, "m h p n"]] | None:
    """`project`, `mixer_step` and `project` in one custom call, so that their kernels can overlap.

    `inward` gives the gate and the mixer's `x`, `B`, `C` and `dt`. The keywords are those of `mixer_step`.
    Returns `y` and the two states, or None if the call is not one for all three kernels.
    """
    check = Arguments("layer_step")
    arrays = {"x": check.floating("x", x, "btd"), **_check_weights(check, A_log, conv_kernels, conv_biases, D, dt_bias)}
    sizes = check.sizes
    check.sizes |= {"e": sizes["h"] * sizes["p"], "f": sizes["g"] * sizes["n"]}
    check.groups("B_kernel", of="x_kernel")
    sequences = check_sequences(check, "hpn", state=ssm_state, **sequence_options)
    window = _check_window(check, conv_state, check.letters["state"][0])
    given = {"out_residual": (residual, "btd")}
    for prefix, (kernels, biases, norm), rows, columns in (("in_", inward, "d", "eeffh"), ("out_", outward, "e", "d")):
        given[f"{prefix}scale"] = (None if norm is None else jnp.asarray(norm.scale), rows)
        for i, (kernel, bias, column) in enumerate(zip(kernels, biases, columns, strict=True)):
            given |= {f"{prefix}kernel{i}": (kernel, rows + column), f"{prefix}bias{i}": (bias, column)}
    arrays |= {name: check.floating(name, *each) for name, each in given.items() if each[0] is not None}

    dtype = outward.kernels[0].dtype
    first, last = (check_settings(check, each.norm, dtype) for each in (inward, outward))
    apart = implementation == "xla" or cuda.obstacle(sizes) or spans_devices([*arrays.values(), window])
    if apart or not cuda.serves(arrays, first, last):
        return None
    recurrence = Recurrence(
        LAYER_STEP,
        {name: (value, check.letters[name]) for name, value in arrays.items()},
        y="btd",
        y_dtype=widest(dtype, arrays.get("out_residual")),
        state=(dtype, "hpn"),
        implementation=implementation,
        split="b",
        attributes={"inward": first, "outward": last, "step_size": check_step_size(check, True, dt_limit)},
    )
    results = recurrence.with_states(sequences, {"conv_state": (window, "jhw")})
    return results["y"], results["conv_state"], results["state"]


def _check_weights(
    check: Arguments,
    A_log: ArrayLike,
    conv_kernels: Sequence[ArrayLike],
    conv_biases: Sequence[ArrayLike] | None,
    D: ArrayLike | None,
    dt_bias: ArrayLike | None,
) -> dict[str, Array]:
    """Those that are given, under their names as operands."""
    weights = {
        **_check_parts(check, "conv_kernels", conv_kernels, "kernel", "k"),
        **({} if conv_biases is None else _check_parts(check, "conv_biases", conv_biases, "bias", "")),
        "A_log": check.floating("A_log", A_log, "h"),
        "D": check.optional("D", D, "h", "hp"),
        "dt_bias": check.optional("dt_bias", dt_bias, "h"),
    }
    return {name: value for name, value in weights.items() if value is not None}


def _check_window(check: Arguments, conv_state: ArrayLike, rows: str) -> Array:
    check.sizes |= {"j": check.sizes["k"] - 1, "w": check.sizes["p"] + 2 * check.sizes["n"]}
    return check.floating("conv_state", conv_state, rows + "jhw")


def _check_parts(check: Arguments, name: str, values: Sequence[ArrayLike], role: str, taps: str) -> dict[str, Array]:
    if len(values) != len(_PARTS):
        check.fail(f"{name} has {len(values)} arrays. Pass three: for x, B and C.")
    return {
        f"{part}_{role}": check.floating(f"{part}_{role}", value, taps + letters)
        for (part, letters), value in zip(_PARTS.items(), values, strict=True)
    }
