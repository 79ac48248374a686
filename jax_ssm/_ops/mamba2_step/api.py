"""The signatures and checks of `mixer_step` and `layer_step`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.sequences.options import Slots
from jax_ssm._ops.fused_step import check_convolution, run_layer, run_mixer
from jax_ssm._ops.mamba2_step import cuda, xla
from jax_ssm._ops.project.pair import Matrices
from jax_ssm._ops.step_size import check_step_size

MIXER_STEP = Op("mixer_step", xla.mixer, cuda.mixer)
LAYER_STEP = Op("layer_step", xla.layer, cuda.layer)

MAX_BACKLOG = 7


class Backlog(NamedTuple):
    """The tokens that each row's `ssm_state` may not include yet. Keeping them saves writing that state.

    A row's state is unspecified from a step that defers until the next that does not.

    Attributes:
      entries: `(b, h, capacity, width)`, of `backlog_width` and in the dtype of `x`. Donate them.
      behind: `(b,)`: how many steps in a row have just deferred.
      defers: `(b,)`: whether this one may. Then `behind` must be below the capacity, and the row must stay in its slot.
    """

    entries: Array
    behind: Array
    defers: Array


def backlog_width(p: int, n: int) -> int | None:
    """Of an entry, which has `x`, `B`, the step size and the decay. None if these sizes can have no backlog."""
    return None if p % 8 or n % 8 else p + n + 8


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
    backlog: Backlog | None = None,
    implementation: Implementation = None,
) -> tuple[Array, ...]:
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
      backlog: With one token a row and `slots`, lets the call put off writing `ssm_state`.

    Returns:
      `y` and the two states, and with `backlog` its new entries.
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
    check.nonempty("B", "n")
    check.groups("B", of=f"x {inputs.shape}")
    if backlog is not None:
        arrays |= _check_backlog(check, backlog, inputs.dtype, slots is not None and offsets is None)
    return run_mixer(
        MIXER_STEP,
        check,
        arrays,
        {"step_size": check_step_size(check, True, dt_limit)},
        conv_state=conv_state,
        ssm_state=ssm_state,
        reset=reset,
        lengths=lengths,
        segment_ids=segment_ids,
        offsets=offsets,
        slots=slots,
        reverse=reverse,
        backlog=backlog and backlog.entries,
        implementation=implementation,
    )


def layer_step(
    x: Float[Array, "b t d"],
    inward: Matrices,
    outward: Matrices,
    *,
    A_log: Float[ArrayLike, " h"],
    conv_kernels: Sequence[ArrayLike],
    conv_biases: Sequence[ArrayLike] | None,
    D: Float[ArrayLike, " h"] | None,
    dt_bias: Float[ArrayLike, " h"] | None,
    dt_limit: tuple[float, float] | None,
    backlog: Backlog | None = None,
    **options: Any,
) -> tuple[Array, ...] | None:
    """`project`, `mixer_step` and `project` in one custom call, so that their kernels can overlap.

    `inward` gives the gate and the mixer's `x`, `B`, `C` and `dt`. The keywords are `residual` and those of
    `mixer_step`. Returns what that does, or None if the call is not one for all three kernels.
    """
    check = Arguments("layer_step")
    arrays = {"x": check.floating("x", x, "btd"), **_check_weights(check, A_log, conv_kernels, conv_biases, D, dt_bias)}
    check.groups("B_kernel", of="x_kernel")
    if backlog is not None:
        rows_have_slots = options.get("slots") is not None and options.get("offsets") is None
        arrays |= _check_backlog(check, backlog, inward.kernels[0].dtype, rows_have_slots)
        options["backlog"] = backlog.entries
    attributes = {"step_size": check_step_size(check, True, dt_limit)}
    return run_layer(LAYER_STEP, check, arrays, attributes, inward, outward, "eeffh", **options)


def _check_backlog(check: Arguments, backlog: Backlog, dtype: Any, rows_have_slots: bool) -> dict[str, Array]:
    entries, sizes = check.floating("backlog.entries", backlog.entries, "bhur"), check.sizes
    if not (rows_have_slots and sizes["t"] == 1):
        check.fail("backlog needs one token a row, and slots. Leave it out.")
    if (entries.dtype, sizes["r"]) != (dtype, backlog_width(sizes["p"], sizes["n"])) or sizes["u"] > MAX_BACKLOG:
        check.fail(f"backlog.entries is {entries.dtype}{list(entries.shape)}. Make it as Backlog describes.")
    return {
        "behind": check.indices("behind", backlog.behind, "b"),
        "defers": check.boolean("defers", backlog.defers, "b"),
    }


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
        **check_convolution(check, "xBC", conv_kernels, conv_biases),
        "A_log": check.floating("A_log", A_log, "h"),
        "D": check.optional("D", D, "h", "hp"),
        "dt_bias": check.optional("dt_bias", dt_bias, "h"),
    }
    return {name: value for name, value in weights.items() if value is not None}
