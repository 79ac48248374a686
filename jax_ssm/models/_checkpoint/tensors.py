"""Lists a model's tensors under the names that its family's checkpoints give them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jax_ssm.models._architecture import Architecture, Branch, Stage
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


def _of_layer(layer: Layer, stages: Sequence[Stage]) -> Iterator[Tensor]:
    for stage in stages:
        for norm in filter(None, (stage.norm, stage.post_norm)):
            yield from getattr(layer, norm.name).tensors(norm.stored_as)
        for branch in stage.branches:
            yield from _of_branch(getattr(layer, branch.name), branch)


def _of_branch(part: Part, branch: Branch) -> Iterator[Tensor]:
    tensors: dict[str, Tensor] = {}
    for tensor in part.tensors():
        module, dot, rest = tensor.name.partition(".")
        name = f"{branch.stored_as}.{branch.renames.get(module, module)}{dot}{rest}"
        earlier = tensors[name].parts if name in tensors else ()
        tensors[name] = replace(tensor, name=name, parts=[*earlier, *tensor.parts])
    yield from tensors.values()
