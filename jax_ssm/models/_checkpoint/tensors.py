"""Says which of a model's parameters make up each tensor of a checkpoint, for both `load` and `save`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from flax import nnx

from jax_ssm import nn
from jax_ssm.models._architecture import Names
from jax_ssm.models._layer import Layer
from jax_ssm.models._model import CausalLM

HEAD = "lm_head.weight"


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


def tensors_of(model: CausalLM, names: Names) -> list[Tensor]:
    tensors = [Tensor(f"{names.embed}.weight", [model.embed.embedding])]
    for i, layer in enumerate(model.layers):
        tensors += _layer(f"{names.layers}.{i}", layer, names)
    tensors.append(Tensor(f"{names.final_norm}.weight", [model.norm.scale]))
    return tensors if model.unembed is None else [*tensors, Tensor(HEAD, [model.unembed.embedding])]


def _layer(at: str, layer: Layer, names: Names) -> Iterator[Tensor]:
    if layer.norm is not None:
        yield Tensor(f"{at}.{names.norm}.weight", [layer.norm.scale])
    if layer.mamba is not None:
        yield from _mamba(f"{at}.{names.mamba}", layer.mamba)
    if layer.attention is not None:
        for part in "qkv":
            yield from _linear(f"{at}.{names.attention}.{part}_proj", layer.attention.in_proj[part])
        yield from _linear(f"{at}.{names.attention}.o_proj", layer.attention.out_proj)
    if layer.mlp is not None:
        yield Tensor(f"{at}.{names.mlp_norm}.weight", [layer.mlp_norm.scale])
        if names.gate == names.up:
            yield from _linear(f"{at}.{names.up}", layer.mlp.in_proj["gate"], layer.mlp.in_proj["up"])
        else:
            for part, projection in layer.mlp.in_proj.items():
                yield from _linear(f"{at}.{getattr(names, part)}", projection)
        yield from _linear(f"{at}.{names.down}", layer.mlp.out_proj)


def _mamba(at: str, layer: nn.Mamba | nn.Mamba2) -> Iterator[Tensor]:
    if isinstance(layer, nn.Mamba):
        yield from _linear(f"{at}.in_proj", layer.in_proj["x"], layer.in_proj["z"])
        yield from _linear(f"{at}.conv1d", layer.conv, layout="taps")
        yield from _linear(f"{at}.x_proj", layer.x_proj)
        yield from _linear(f"{at}.dt_proj", layer.dt_proj)
        yield Tensor(f"{at}.dt_proj.bias", [layer.dt_bias])
    else:
        yield from _linear(f"{at}.in_proj", *(layer.in_proj[part] for part in ("z", "x", "B", "C", "dt")))
        yield from _linear(f"{at}.conv1d", *(layer.conv[part] for part in "xBC"), layout="taps")
        yield Tensor(f"{at}.dt_bias", [layer.dt_bias])
        if layer.norm is not None:
            yield Tensor(f"{at}.norm.weight", [layer.norm.scale])
    yield Tensor(f"{at}.A_log", [layer.A_log])
    yield Tensor(f"{at}.D", [layer.D])
    yield from _linear(f"{at}.out_proj", layer.out_proj)


def _linear(at: str, *modules: Any, layout: Literal["matrix", "taps"] = "matrix") -> Iterator[Tensor]:
    yield Tensor(f"{at}.weight", [module.kernel for module in modules], layout)
    if modules[0].bias is not None:
        yield Tensor(f"{at}.bias", [module.bias for module in modules])
