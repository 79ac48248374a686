"""The signature and checks of `project`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float

from jax_ssm._core import backend
from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import widest
from jax_ssm._core.primitive import run
from jax_ssm._core.sharding import spans_devices
from jax_ssm._ops.project import cuda, xla

PROJECT = Op("project", xla.forward, cuda.forward)

_COLUMNS = "nopqruvw"  # a letter for each kernel's second axis


class Norm(NamedTuple):
    """An RMS norm within each of `groups` equal runs of the features, and then a product with `offset + scale`."""

    scale: Float[ArrayLike, " k"]
    epsilon: float
    groups: int = 1
    offset: float = 0.0  # added in at least float32


class Residual(NamedTuple):
    """Stands for a residual to which a projection's output is added times `multiplier`."""

    x: Float[Array, "*rows _"]
    multiplier: float


def project(
    x: Float[ArrayLike, "*rows k"],
    kernels: Sequence[Float[ArrayLike, "k _"]],
    biases: Sequence[Float[ArrayLike, " _"] | None] | None = None,
    *,
    gate: Float[ArrayLike, "*rows k"] | None = None,
    norm: Norm | None = None,
    residual: Float[Array, "*rows _"] | Residual | None = None,
    copies: Sequence[Array] = (),
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> list[Float[Array, "*rows _"]]:
    """`[residual + norm(x · silu(gate)) @ kernel + bias for each kernel]`, with each part only if it is given.

    A few rows on one device take one custom call. Any other call is plain `jax.numpy`, whatever `implementation` says.

    Args:
      x: The input. After the gate and the norm it is rounded to the dtype of the kernels.
      kernels: Matrices of one dtype, each (in, out).
      biases: One vector, or None, for each kernel.
      gate: Multiplies `x` through SiLU, before the norm.
      norm: Normalises `x`.
      residual: Added to the output of a single kernel, once that is rounded to `dtype`.
      copies: Arrays that equal `x`, for the second and later products to read. Only without `gate` and `norm`.
      dtype: That of the outputs; by default, of the kernels. With `residual`, the two are promoted.
      implementation: "cuda", "xla", or None for the kernel on an NVIDIA GPU and XLA elsewhere.
    """
    check = Arguments("project")
    backend.check_request(check.op, implementation, None)
    inputs = check.floating("x", x)
    *rows, k = inputs.shape
    operands = {"x": inputs}
    residual, multiplier = split_residual(residual)

    def add(name: str, value: ArrayLike | None, *shape: int) -> None:
        if value is not None:
            operands[name] = check.floating(name, value)
            if operands[name].shape != shape:
                check.fail(f"{name} has shape {operands[name].shape}, but must be {shape}.")

    matrices = [check.floating(f"kernel{i}", kernel) for i, kernel in enumerate(kernels)]
    if len({kernel.dtype for kernel in matrices}) != 1:
        check.fail(f"kernels have dtypes {[str(w.dtype) for w in matrices]}. Pass at least one, all alike.", TypeError)
    if biases is not None and len(biases) != len(kernels):
        check.fail(f"got {len(biases)} biases for {len(kernels)} kernels. Pass a bias or None for each.")
    if residual is not None and len(kernels) > 1:
        check.fail(f"got a residual for {len(kernels)} kernels. Pass it with one kernel only.")
    for i, kernel in enumerate(matrices):
        add(f"kernel{i}", kernel, k, kernel.shape[-1])
        add(f"bias{i}", None if biases is None else biases[i], kernel.shape[-1])
    add("gate", gate, *rows, k)
    add("scale", norm and norm.scale, k)
    add("residual", residual, *rows, matrices[0].shape[-1])
    settings = check_settings(check, norm, matrices[0].dtype if dtype is None else dtype, multiplier)
    if k % settings.groups:
        check.fail(f"norm.groups is {settings.groups}, but must divide the {k} features of x.")

    if implementation == "xla" or spans_devices(list(operands.values())) or not cuda.serves(operands, settings):
        return list(xla.forward(copies, **operands, settings=settings).values())

    columns = _COLUMNS[: len(kernels)]
    letters = {"x": "bk", "gate": "bk", "scale": "k", "residual": "b" + columns[0]}
    for i, column in enumerate(columns):
        letters |= {f"kernel{i}": "k" + column, f"bias{i}": column}
    flat = operands | {
        name: value.reshape(math.prod(rows), -1) for name, value in operands.items() if "b" in letters[name]
    }
    promoted = widest(settings.dtype, operands.get("residual"))
    results = run(
        PROJECT,
        {name: (value, letters[name]) for name, value in flat.items()},
        {f"y{i}": (promoted, "b" + column) for i, column in enumerate(columns)},
        split="b",
        implementation=implementation,
        attributes={"settings": settings},
    )
    return [y.reshape(*rows, -1) for y in results.values()]


def split_residual(residual: Array | Residual | None) -> tuple[Array | None, float]:
    return residual if isinstance(residual, Residual) else (residual, 1.0)


def check_settings(check: Arguments, norm: Norm | None, dtype: DTypeLike, multiplier: float = 1.0) -> xla.Settings:
    return xla.Settings(
        epsilon=0.0 if norm is None else check.real("norm.epsilon", norm.epsilon),
        groups=1 if norm is None else check.integer("norm.groups", norm.groups, minimum=1),
        offset=0.0 if norm is None else check.real("norm.offset", norm.offset),
        dtype=jnp.dtype(dtype),
        multiplier=check.real("residual.multiplier", multiplier),
    )
