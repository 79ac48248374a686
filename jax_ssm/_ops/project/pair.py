"""What the ops share that have a layer's first and last projections in one custom call, so that the kernels overlap.

The layer's input is "x", `(b, t, d)`, and the last projection's is `(b, t, e)`. The names of the projections' other
operands start with "in_" and "out_".
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_ssm._core.call import Arrays, Implementation, Types
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import widest
from jax_ssm._core.primitive import Operands
from jax_ssm._core.sharding import spans_devices
from jax_ssm._ops.project import cuda
from jax_ssm._ops.project.api import Norm, Residual, check_settings, split_residual
from jax_ssm._ops.project.xla import Settings, matrices


class Matrices(NamedTuple):
    """The weights of one call of `project`.

    Attributes:
      upcoming: For a layer's last projection, the matrix that will be read next. It changes no result, but the kernel
        starts to bring it into L2.
    """

    kernels: Sequence[Array]
    biases: Sequence[Array | None]
    norm: Norm | None
    upcoming: Array | None = None


class Pair(NamedTuple):
    """What to bind such an op with."""

    operands: Operands
    attributes: dict[str, Settings]  # "inward" and "outward"
    dtype: DTypeLike  # of the output


def check_pair(
    check: Arguments,
    arrays: Arrays,
    inward: Matrices,
    outward: Matrices,
    columns: str,
    residual: Array | Residual | None,
    implementation: Implementation,
    *states: Array,
    most_rows: int = cuda.FEW_ROWS,
) -> Pair | None:
    """None if the kernel is not made for both projections, or if the operands or `states` span devices.

    `arrays` are the op's other operands, which `check` has seen. `columns` has a letter for the width of each matrix of
    `inward`.
    """
    stream, multiplier = split_residual(residual)
    given = {"out_residual": (stream, "btd"), "out_upcoming": (outward.upcoming, "yz")}
    for prefix, (kernels, biases, norm, _), rows, widths in (
        ("in_", inward, "d", columns),
        ("out_", outward, "e", "d"),
    ):
        given[f"{prefix}scale"] = (None if norm is None else jnp.asarray(norm.scale), rows)
        for i, (kernel, bias, column) in enumerate(zip(kernels, biases, widths, strict=True)):
            given |= {f"{prefix}kernel{i}": (kernel, rows + column), f"{prefix}bias{i}": (bias, column)}
    arrays = arrays | {name: check.floating(name, *each) for name, each in given.items() if each[0] is not None}

    dtype = outward.kernels[0].dtype
    first, last = check_settings(check, inward.norm, dtype), check_settings(check, outward.norm, dtype, multiplier)
    if (
        implementation == "xla"
        or spans_devices([*arrays.values(), *states])
        or not serves(arrays, first, last, most_rows)
    ):
        return None
    operands = {name: (value, check.letters[name]) for name, value in arrays.items()}
    return Pair(operands, {"inward": first, "outward": last}, widest(dtype, stream))


def named(prefix: str, arguments: Mapping[str, Any]) -> Arrays:
    return {name.removeprefix(prefix): x for name, x in arguments.items() if name.startswith(prefix)}


def between(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that belong to neither projection."""
    return {name: value for name, value in arguments.items() if not name.startswith(("in_", "out_"))}


def serves(operands: Arrays, inward: Settings, outward: Settings, most_rows: int = cuda.FEW_ROWS) -> bool:
    """Whether the kernel of the projections is made for both."""
    x = operands["x"]
    mixed: Any = jax.ShapeDtypeStruct((*x.shape[:2], len(operands["out_kernel0"])), inward.dtype)
    first, last = named("in_", operands) | {"x": x}, named("out_", operands) | {"x": mixed}
    return cuda.serves(first, inward, most_rows) and cuda.serves(last, outward, most_rows)


def for_handler(
    wanted: Types, operands: Arrays, shapes: Mapping[str, tuple[int, ...]], inward: Settings, outward: Settings
) -> tuple[Arrays, dict[str, jax.ShapeDtypeStruct], dict[str, Any]]:
    """The handler's operands, results and attributes. `shapes` are those of the scratch between the projections."""
    x = operands["x"]
    results = {name: jax.ShapeDtypeStruct(shape, inward.dtype) for name, shape in shapes.items()}
    results["y"] = wanted.get("y", jax.ShapeDtypeStruct(x.shape, x.dtype))
    for prefix in ("in_", "out_"):
        results |= cuda.scratch(x.shape[0] * x.shape[1], matrices(named(prefix, operands)), prefix)
    attributes = cuda.attributes(inward, "in_") | cuda.attributes(outward, "out_")
    return {"in_x" if name == "x" else name: value for name, value in operands.items()}, results, attributes
