"""The signature and checks of `mamba3_step`."""

from typing import Any

from jax.typing import ArrayLike
from jaxtyping import Float

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.sequences.options import NO_OPTIONS, Recurrence, check_sequences
from jax_ssm._ops import matrix_state
from jax_ssm._ops.fused_step import Stepped, run_with_window
from jax_ssm._ops.mamba3_scan.api import check_sizes
from jax_ssm._ops.mamba3_scan.cuda import obstacle
from jax_ssm._ops.mamba3_step import cuda, xla
from jax_ssm._ops.mamba3_step.formulas import Tokens, Weights

STEP = Op("mamba3_step", xla.forward, cuda.forward)

_TOKEN_LETTERS = ("bthp", "bthp", "btrgn", "btrgn", "bth", "bth", "bth", "bta")
_WEIGHT_LETTERS = ("h", "h", "n", "n", "hrn", "hrn", "hrp", "hrp", "hrp")


def mamba3_step(
    tokens: Tokens,
    weights: Weights,
    *,
    min_rate: float,
    epsilon: float,
    conv_state: Float[ArrayLike, "m 1 h p+r*n"],
    ssm_state: Float[ArrayLike, "m h p n"],
    implementation: Implementation = None,
    **sequence_options: Any,
) -> Stepped:
    """All that `nn.Mamba3` does between its projections, in one launch that goes token by token.

    `z` must be finite at padding. In `conv_state` each head has its last `x`, and its own copy of its group's last `B`
    as `formulas.normalized` gives it. The sequence options apply to both states. Returns `y` and the two states.
    """
    check = Arguments("mamba3_step")
    arrays = zip((tokens._asdict() | weights._asdict()).items(), _TOKEN_LETTERS + _WEIGHT_LETTERS, strict=True)
    operands = {name: (check.optional(name, value, letters), letters) for (name, value), letters in arrays}
    check_sizes(check, "angle")
    if len(dtypes := {x.dtype.name for x in tokens}) > 1:
        check.fail(f"tokens have the dtypes {sorted(dtypes)}. Cast them all to one.", TypeError)
    if any((w is None) != (check.sizes["r"] == 1) for w in (weights.mimo_x, weights.mimo_z, weights.mimo_out)):
        check.fail(f"the rank is {check.sizes['r']}. Pass mimo_x, mimo_z and mimo_out above rank 1, and only there.")
    state = check.floating("ssm_state", ssm_state)
    sequences = check_sequences(check, "hpn", state=state, **NO_OPTIONS | sequence_options)
    check.sizes |= {"j": 1, "w": check.sizes["p"] + check.sizes["r"] * check.sizes["n"]}
    window = check.floating("conv_state", conv_state, check.letters["state"][0] + "jhw")
    recurrence = Recurrence(
        STEP,
        operands,
        y="bthp",
        state=(state.dtype, "hpn"),
        implementation=implementation,
        attributes={"min_rate": check.real("min_rate", min_rate), "epsilon": check.real("epsilon", epsilon)},
        obstacle=obstacle(check.sizes["r"]) or matrix_state.obstacle(check.sizes),
    )
    return run_with_window(recurrence, sequences, (window, "jhw"))
