"""What the decoding steps of Mamba-2 and Gated DeltaNet share.

Each is a mixer, which convolves three parts and then advances a matrix state, between two calls of `project`. The parts
are a head's "x" and two that its group shares.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ssm._core.buffers import buffer_like
from jax_ssm._core.call import Arrays, Implementation, Op, Types
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import widest
from jax_ssm._core.extension import call_handler
from jax_ssm._core.sequences.cuda import kernel_operands
from jax_ssm._core.sequences.options import Recurrence, Sequences, check_sequences
from jax_ssm._ops import matrix_state
from jax_ssm._ops.conv import xla as conv
from jax_ssm._ops.project import pair
from jax_ssm._ops.project.api import Residual
from jax_ssm._ops.project.cuda import MANY_ROWS
from jax_ssm._ops.project.pair import Matrices
from jax_ssm._ops.project.xla import Settings

MAX_TOKENS = 16  # past this, the chunked kernels are faster

_MAX_WIDTH = 8
_STATES = ("state", "conv_state", "backlog")

Stepped = tuple[Array, Array, Array]  # y, and the states of the convolution and of the recurrence


def obstacle(sizes: Mapping[str, int]) -> str | None:
    if sizes["k"] > _MAX_WIDTH:
        return f"k is {sizes['k']}, past the kernel's limit of {_MAX_WIDTH}"
    return matrix_state.obstacle(sizes)


def check_convolution(
    check: Arguments, parts: str, kernels: Sequence[ArrayLike], biases: Sequence[ArrayLike] | None
) -> Arrays:
    """The weights under their names as operands. `parts` has a letter for the name of each part."""
    weights = {}
    for name, values, role, taps in (("conv_kernels", kernels, "kernel", "k"), ("conv_biases", biases, "bias", "")):
        if values is None:
            continue
        if len(values) != len(parts):
            check.fail(f"{name} has {len(values)} arrays. Pass three: for {parts[0]}, {parts[1]} and {parts[2]}.")
        for part, letters, value in zip(parts, ("hp", "gn", "gn"), values, strict=True):
            weights[f"{part}_{role}"] = check.floating(f"{part}_{role}", value, taps + letters)
    return weights


def run_mixer(
    op: Op,
    check: Arguments,
    arrays: Arrays,
    attributes: Mapping[str, Any],
    *,
    conv_state: ArrayLike,
    ssm_state: ArrayLike,
    implementation: Implementation,
    backlog: Any = None,
    **sequence_options: Any,
) -> Any:
    """Binds a mixer. `check` has seen `arrays`, which start with "x". Any `backlog` is a fourth result."""
    check.nonempty("x", "hp")
    check.nonempty("x_kernel", "k")
    sequences = check_sequences(check, "hpn", state=check.floating("ssm_state", ssm_state), **sequence_options)
    recurrence = Recurrence(
        op,
        {name: (value, check.letters[name]) for name, value in arrays.items()},
        y="bthp",
        state=(arrays["x"].dtype, "hpn"),
        implementation=implementation,
        attributes=attributes,
        obstacle=obstacle(check.sizes),
    )
    return run_with_window(recurrence, sequences, (_check_window(check, conv_state), "jhw"), backlog)


def run_layer(
    op: Op,
    check: Arguments,
    arrays: Arrays,
    attributes: Mapping[str, Any],
    inward: Matrices,
    outward: Matrices,
    columns: str,
    *,
    residual: Array | Residual | None,
    conv_state: Array,
    ssm_state: Array,
    implementation: Implementation,
    backlog: Array | None = None,
    **sequence_options: Any,
) -> Any:
    """Binds a mixer with its projections, or gives None if the call is not one for all three kernels.

    `columns` has a letter for the width of each matrix of `inward`: "e" is `h * p`, and "f" is `g * n`. Any `backlog`
    is a fourth result.
    """
    check.sizes |= {"e": check.sizes["h"] * check.sizes["p"], "f": check.sizes["g"] * check.sizes["n"]}
    sequences = check_sequences(check, "hpn", state=ssm_state, **sequence_options)
    window = _check_window(check, conv_state)
    both = pair.check_pair(
        check, arrays, inward, outward, columns, residual, implementation, window, most_rows=MANY_ROWS
    )
    if both is None or obstacle(check.sizes):
        return None
    recurrence = layer_recurrence(op, both, (outward.kernels[0].dtype, "hpn"), implementation, attributes)
    return run_with_window(recurrence, sequences, (window, "jhw"), backlog)


def layer_recurrence(
    op: Op, both: pair.Pair, state: tuple[Any, str], implementation: Implementation, attributes: Mapping[str, Any]
) -> Recurrence:
    """Of an op that holds a whole layer."""
    return Recurrence(
        op,
        both.operands,
        y="btd",
        y_dtype=both.dtype,
        state=state,
        implementation=implementation,
        split="b",
        attributes={**both.attributes, **attributes},
    )


def run_with_window(
    recurrence: Recurrence, sequences: Sequences, window: tuple[Array, str], backlog: Array | None = None
) -> Any:
    """Gives `y`, the states of the convolution and of the recurrence, and any backlog."""
    further = {"conv_state": window} | ({} if backlog is None else {"backlog": (backlog, "bhur")})
    results = recurrence.with_states(sequences, further)
    return tuple(results[name] for name in ("y", "conv_state", "state", "backlog") if name in results)


def convolve(parts: str, conv_state: Array, **arguments: Any) -> tuple[list[Array], Array, dict[str, Any]]:
    """In `jax.numpy`, the parts after the convolution, with a copy of its group's for each head, and the new state.

    `arguments` are the parts, their weights and the sequence options. Those options are the third result.
    """
    (b, t, h, p), (g, n) = arguments["x"].shape, arguments[parts[1]].shape[2:]
    d = h * (p + 2 * n)

    def joined(suffix: str) -> Array:
        own, *shared = (arguments.pop(part + suffix) for part in parts)
        each = [own, *(x.repeat(h // g, axis=-2) for x in shared)]
        return jnp.concatenate([x.astype(widest(*each)) for x in each], axis=-1).reshape(*own.shape[:-2], d)

    x, weight, bias = joined(""), joined("_kernel"), joined("_bias") if "x_bias" in arguments else None
    window = conv_state.reshape(*conv_state.shape[:-2], d)
    results = conv.forward(x=x, weight=weight, bias=bias, silu=True, start=0, state=window, **arguments)
    outputs = jnp.split(results["y"].reshape(b, t, h, p + 2 * n), [p, p + n], axis=-1)
    return outputs, results["state"].reshape(conv_state.shape), arguments


def call_mixer(handler: str, operands: Arrays, *, reverse: bool, **attributes: Any) -> Arrays:
    return call_in_place(handler, operands, {"y": buffer_like(operands["x"])}, reverse=reverse, **attributes)


def call_layer(
    handler: str,
    wanted: Types,
    operands: Arrays,
    shapes: Mapping[str, tuple[int, ...]],
    *,
    inward: Settings,
    outward: Settings,
    **attributes: Any,
) -> Arrays:
    """`shapes` are those of what `inward` gives. They and the mixer's output are scratch."""
    operands, results, own = pair.for_handler(wanted, operands, {**shapes, "mixed": shapes["x"]}, inward, outward)
    return call_in_place(handler, operands, results, **attributes, **own)


def call_in_place(handler: str, operands: Arrays, results: Types, *, reverse: bool, **attributes: Any) -> Arrays:
    """The kernel always writes the states, since it updates them where they lie."""
    states = {name: buffer_like(operands[name]) for name in _STATES if name in operands}
    operands = kernel_operands(operands, reverse)
    return call_handler(handler, operands, {**results, **states}, in_place=_STATES, reverse=reverse, **attributes)


def _check_window(check: Arguments, conv_state: ArrayLike) -> Array:
    check.sizes |= {"j": check.sizes["k"] - 1, "w": check.sizes["p"] + 2 * check.sizes["n"]}
    return check.floating("conv_state", conv_state, check.letters["state"][0] + "jhw")
