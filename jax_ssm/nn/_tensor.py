"""How parameters make up the tensors of a checkpoint, for both `load` and `save`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from flax import nnx


@dataclass(frozen=True)
class Tensor:
    """Parameters joined along axis 0, in PyTorch's layout: a matrix is `(out, in)` and taps are `(channels, 1, k)`."""

    name: str
    parts: Sequence[nnx.Param]
    layout: Literal["same", "matrix", "taps"] = "same"

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = [part.shape if self.layout == "same" else part.shape[::-1] for part in self.parts]
        return (sum(shape[0] for shape in shapes), *(1,) * (self.layout == "taps"), *shapes[0][1:])

    @property
    def nbytes(self) -> int:
        return sum(part.size * part.dtype.itemsize for part in self.parts)

    def split(self, stored: np.ndarray) -> list[np.ndarray]:
        """Each part's value, as a view."""
        if self.layout == "same":
            return np.split(stored, np.cumsum([part.shape[0] for part in self.parts[:-1]], dtype=int))
        joined = stored.reshape(len(stored), -1).T
        return np.split(joined, np.cumsum([part.shape[1] for part in self.parts[:-1]], dtype=int), axis=1)

    def join(self) -> np.ndarray:
        values = [np.asarray(part[...] if self.layout == "same" else part[...].T) for part in self.parts]
        return np.ascontiguousarray(np.concatenate(values).reshape(self.shape))


def weight_and_bias(name: str, *modules: Any, layout: Literal["matrix", "taps"] = "matrix") -> Iterator[Tensor]:
    """The tensors of one PyTorch module whose outputs are those of these projections, or convolutions, in order."""
    yield Tensor(f"{name}.weight", [module.kernel for module in modules], layout)
    if modules[0].bias is not None:
        yield Tensor(f"{name}.bias", [module.bias for module in modules])
