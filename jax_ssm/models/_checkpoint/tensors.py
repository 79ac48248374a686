"""Lists a model's tensors under the names that its family's checkpoints give them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jax_ssm.models._architecture import Architecture, Branch, Names, Stage
from jax_ssm.models._layer import Layer
from jax_ssm.models._model import CausalLM
from jax_ssm.nn._part import Part
from jax_ssm.nn._tensor import Tensor

HEAD = "lm_head.weight"


def tensors_of(model: CausalLM, plan: Architecture) -> list[Tensor]:
    names = plan.names
    tensors = [Tensor(f"{names.embed}.weight", [model.embed.embedding])]
    for i, (layer, stages) in enumerate(zip(model.layers, plan.layers, strict=True)):
        tensors += [replace(each, name=f"{names.layers}.{i}.{each.name}") for each in _of_layer(layer, stages)]
    tensors += model.norm.tensors(names.final_norm)
    return tensors if model.unembed is None else [*tensors, Tensor(HEAD, [model.unembed.embedding])]


def in_pieces(tensors: Sequence[Tensor], names: Names) -> Iterator[Tensor]:
    """The tensors as `save` writes them. One that the family stores in pieces gives a tensor for each of its parts."""
    for tensor in tensors:
        if pieces := names.pieces_of(tensor.name):
            yield from (replace(tensor, name=name, parts=[x]) for name, x in zip(pieces, tensor.parts, strict=True))
        else:
            yield tensor


def _of_layer(layer: Layer, stages: Sequence[Stage]) -> Iterator[Tensor]:
    for stage in stages:
        for norm in filter(None, (stage.norm, stage.post_norm)):
            yield from getattr(layer, norm.name).tensors(norm.stored_as)
        for branch in stage.branches:
            yield from _of_branch(getattr(layer, branch.name), branch)


def _of_branch(part: Part, branch: Branch) -> Iterator[Tensor]:
    order = {module: i for i, module in enumerate(branch.renames)}
    tensors: dict[str, Tensor] = {}
    for tensor in sorted(part.tensors(), key=lambda each: order.get(_module_of(each), -1)):
        own = _module_of(tensor)
        module = branch.renames.get(own, own)
        name = f"{branch.stored_as}.{module}{tensor.name.removeprefix(own)}".removeprefix(".")
        parts = [*(tensors[name].parts if name in tensors else ()), *tensor.parts]
        tensors[name] = replace(tensor, name=name, parts=parts, runs=branch.interleaved.get(module, tensor.runs))
    yield from tensors.values()


def _module_of(tensor: Tensor) -> str:
    """A tensor that is no module's weight or bias stands for itself."""
    return re.sub(r"\.(weight|bias)$", "", tensor.name)
