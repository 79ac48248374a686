"""How parameters make up the tensors of a checkpoint, for both `load` and `save`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx
from jax import Array, lax


@dataclass(frozen=True)
class Tensor:
    """Parameters joined along axis 0, in PyTorch's layout: a matrix is `(out, in)` and taps are `(channels, 1, k)`.

    Attributes:
      runs: Each part is cut into this many equal runs, and the tensor holds the first run of every part, then the
        second, and so on. Qwen3.5 joins each head's query and gate in this way.
    """

    name: str
    parts: Sequence[nnx.Variable]
    layout: Literal["same", "matrix", "taps"] = "same"
    runs: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = [part.shape if self.layout == "same" else part.shape[::-1] for part in self.parts]
        return (sum(shape[0] for shape in shapes), *(1,) * (self.layout == "taps"), *shapes[0][1:])

    @property
    def nbytes(self) -> int:
        return sum(part.size * part.dtype.itemsize for part in self.parts)

    def split(self, stored: np.ndarray) -> list[np.ndarray]:
        """Each part's value. With one run, it is a view."""
        shapes = [part.shape if self.layout == "same" else part.shape[::-1] for part in self.parts]
        ends = np.cumsum([shape[0] // self.runs for shape in shapes[:-1]], dtype=int)
        pieces = np.split(self._by_run(stored), ends, axis=1)
        values = [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        return values if self.layout == "same" else [value.T for value in values]

    def join(self) -> np.ndarray:
        values = [np.asarray(part[...] if self.layout == "same" else part[...].T) for part in self.parts]
        return np.ascontiguousarray(np.concatenate([self._by_run(x) for x in values], axis=1).reshape(self.shape))

    def _by_run(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.runs, len(x) // self.runs, *x.shape[1:])


@dataclass(frozen=True)
class Stack(Tensor):
    """A matrix for each expert. The one part is `(experts, in, out)`, and the tensor is `(experts, out, in)`.

    `load` fills the part through `from_matrices`, and not through `split`.

    Attributes:
      runs: The tensor holds this many matrices for each expert, one after another, such as a gate's and an up
        projection's. The part's columns alternate between them.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        [(experts, inputs, outputs)] = (part.shape for part in self.parts)
        return experts, outputs, inputs

    def join(self) -> np.ndarray:
        return np.ascontiguousarray(_to_matrices(self.parts[0][...], self.runs)).reshape(self.shape)


def from_matrices(matrices: Array) -> Array:
    """A stack's part from its tensor, cut into `(experts, runs, out / runs, in)`. The host would be slow at this."""
    return lax.collapse(matrices.transpose(0, 3, 2, 1), 2)


@partial(jax.jit, static_argnums=1)
def _to_matrices(part: Array, runs: int) -> Array:
    return part.reshape(*part.shape[:2], -1, runs).transpose(0, 3, 2, 1)


def weight_and_bias(name: str, *modules: Any, layout: Literal["matrix", "taps"] = "matrix") -> Iterator[Tensor]:
    """The tensors of one PyTorch module whose outputs are those of these projections, or convolutions, in order."""
    yield Tensor(f"{name}.weight", [module.kernel for module in modules], layout)
    if modules[0].bias is not None:
        yield Tensor(f"{name}.bias", [module.bias for module in modules])
