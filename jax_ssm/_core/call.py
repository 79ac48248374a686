"""An op's implementations, and everything static about one call of it or of one of its derivatives."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Literal

import jax
from jax import Array

from jax_ssm._core.signature import Port, Signature

Implementation = Literal["cuda", "xla"] | None
Arrays = dict[str, Array]
Types = Mapping[str, jax.ShapeDtypeStruct]


@dataclass(frozen=True, eq=False)
class Op:
    """The functions that serve an op. Each sees one device's share of one call, and returns results by name.

    Operands that are present and static attributes all come as keywords. The CUDA functions first get the types of the
    results that are wanted, and may return more. They return a result that is a sum over a split `b`, such as a
    weight's gradient, unsummed: in float32 with `b` as a first axis. That lets `vmap` fold into the batch.

    Attributes:
      name: The public name, which starts every message.
      xla: Plain `jax.numpy`. Its derivatives come from JAX, unless there is an `xla_backward`.
      cuda: The forward kernels.
      cuda_backward: Gets the operands, the residuals, and the cotangent `d_y` of each result `y` that has one. Returns
        the gradient `d_x` of each operand `x` that is wanted. Without it, gradients come from `xla`.
      whole_groups: With more head shards than groups, a shard normally gets only its own group. With this it gets them
        all, and if there are several, the index of its own as the operand `own_group`.
      xla_backward: As `cuda_backward`, in `jax.numpy` that JAX can differentiate, and without residuals.
      xla_tangent: For an op that is run as `linear`. Gets the tangent `d_x` of each operand that has one, and returns
        `d_y` for each result.
      derives_on_xla: Whether `implementation=None` takes forward-mode and higher derivatives from XLA. Otherwise they
        are refused.
      communicates: Whether the functions use collectives. They then get `plan`: the mesh axes that split each letter.
    """

    name: str
    xla: Callable[..., Arrays]
    cuda: Callable[..., Arrays]
    cuda_backward: Callable[..., Arrays] | None = None
    whole_groups: bool = False
    xla_backward: Callable[..., Arrays] | None = None
    xla_tangent: Callable[..., Arrays] | None = None
    derives_on_xla: bool = False
    communicates: bool = False


@dataclass(frozen=True, repr=False)
class Call:
    """The parameter of the primitive. `run` in `primitive.py` explains the fields that come from its arguments."""

    op: Op
    signature: Signature
    attributes: tuple[tuple[str, Hashable], ...]
    implementation: Implementation
    residuals: tuple[Port, ...]
    obstacle: str | None
    no_gradient: str | None
    derivatives: tuple[Literal["tangent", "backward"], ...] = ()  # applied to the op, innermost first

    @property
    def name(self) -> str:
        return "_".join((self.op.name, *self.derivatives))

    @property
    def kernels(self) -> Callable[..., Arrays] | None:
        if not self.derivatives:
            return self.op.cuda
        return self.op.cuda_backward if self.derivatives == ("backward",) else None

    @property
    def has_all_derivatives(self) -> bool:
        return self.implementation == "xla" or (self.implementation is None and self.op.derives_on_xla)

    def __repr__(self) -> str:
        operands, results = (
            " ".join(f"{port.name}:{port.letters}" for port in ports)
            for ports in (self.signature.operands, self.signature.results)
        )
        return f"({operands} -> {results}, {dict(self.attributes)}, implementation={self.implementation})"

    def on_xla(self, wanted: Types, operands: Arrays) -> Arrays:
        """Serves the call in `jax.numpy`, which has no use for residuals."""
        residuals = {port.name for port in self.residuals}
        operands = {name: x for name, x in operands.items() if name not in residuals}
        results = self._derivative(len(self.derivatives), wanted.keys() - residuals, operands)
        return results | {name: jax.numpy.zeros_like(wanted[name]) for name in wanted.keys() & residuals}

    def _derivative(self, order: int, wanted: Collection[str], operands: Arrays) -> Arrays:
        if order == 0:
            return self.op.xla(**operands, **dict(self.attributes))
        if self.derivatives[:order] == ("backward",) and self.op.xla_backward:
            return self.op.xla_backward(**operands, **dict(self.attributes))
        if self.derivatives[:order] == ("tangent",) and self.op.xla_tangent:
            return self.op.xla_tangent(**operands, **dict(self.attributes))
        prefix = derivative_prefix(order)
        seeds = {name.removeprefix(prefix): x for name, x in operands.items() if name.startswith(prefix)}
        primals = {name: x for name, x in operands.items() if not name.startswith(prefix)}
        targets = [name.removeprefix(prefix) for name in wanted]
        backward = self.derivatives[order - 1] == "backward"
        inputs, outputs = (targets, list(seeds)) if backward else (list(seeds), targets)

        def f(moving: Arrays) -> Arrays:
            results = self._derivative(order - 1, outputs, primals | moving)
            return {name: results[name].astype(seeds[name].dtype) if backward else results[name] for name in outputs}

        point = {name: primals[name] for name in inputs}
        derived = jax.vjp(f, point)[1](seeds)[0] if backward else jax.jvp(f, (point,), (seeds,))[1]
        return {prefix + name: x for name, x in derived.items()}


def derivative_prefix(order: int) -> str:
    """Starts the names of the tangents, cotangents and gradients that the derivative of this order adds."""
    return "d_" if order == 1 else f"d{order}_"
