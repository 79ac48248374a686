"""Writes a checkpoint."""

import json
import math
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from jax_ssm._core.checks import Arguments
from jax_ssm.models import _families
from jax_ssm.models._architecture import Architecture, Names
from jax_ssm.models._checkpoint import hub, staging
from jax_ssm.models._checkpoint.abstract import abstract_model, derived_values
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._checkpoint.differences import differences
from jax_ssm.models._checkpoint.index import INDEX, WEIGHTS, WEIGHTS_KEY
from jax_ssm.models._checkpoint.source import CHAT_TEMPLATES, TOKENIZER
from jax_ssm.models._checkpoint.tensors import in_pieces, tensors_of
from jax_ssm.models._checkpoint.unread import unread_tensors
from jax_ssm.models._lora import adapter_paths
from jax_ssm.models._model import CausalLM
from jax_ssm.nn._tensor import Stack, Tensor

_SHARD_BYTES = 4 << 30
_FAULTS_SHOWN = 4


def save(model: CausalLM, folder: str | os.PathLike[str]) -> None:
    """Writes what `transformers` and `load` both open, with the tokenizer and generation config of the model's source.

    The weights keep their dtypes. A model that no longer matches its config is refused before anything is written. If
    the process is killed, `load` opens either the folder's old checkpoint or the new one. Other files are left alone.

    Only the language model is written. So a checkpoint that also holds tensors which `load` leaves unread, such as a
    vision tower, is never replaced.

    Args:
      model: The model to write.
      folder: It is created if need be, and a checkpoint in it is replaced.
    """
    check = Arguments("save")
    if not isinstance(model, CausalLM):
        check.fail(f"model is a {type(model).__name__}. Pass a CausalLM, and then the folder.", TypeError)
    plan = _families.describe(Config(check, model.config))
    target = checked_target(model, folder)
    tensors = _checked_tensors(check, model, plan)

    config = model.config
    dtype = max(tensors, key=lambda tensor: math.prod(tensor.shape)).parts[0].dtype.name
    config |= {"dtype": dtype} | ({"torch_dtype": dtype} if "torch_dtype" in config else {})
    config.pop(WEIGHTS_KEY, None)  # it names a file of the source

    target.mkdir(parents=True, exist_ok=True)
    with staging.replacing(target, json.dumps(_families.as_stored(config), indent=2).encode()) as staged:
        for name, data in model.source.files:
            _write(staged / name, data)
        for name in _tokenizer_to_keep(staged, target):
            _write(staged / name, (target / name).read_bytes())
        _write_weights(tensors, plan.names, staged)


def checked_target(model: CausalLM, folder: str | os.PathLike[str]) -> Path:
    """The folder, if `save` may write the model to it."""
    check, target = Arguments("save"), Path(folder).expanduser()
    if target.exists() and not target.is_dir():
        check.fail(f"{target} is a file. Pass a folder.", NotADirectoryError)
    if hub.is_snapshot(target):
        check.fail(f"{target} is the hub cache's copy of a published model. Pass a folder of your own.")
    prefixes = _families.describe(Config(check, model.config)).names.unread
    if target.is_dir() and (unread := unread_tensors(check, target, prefixes)):
        check.fail(
            f"the checkpoint in {target} holds tensors that load leaves unread, such as {unread[0]}. "
            "Replacing it would lose them. Save to another folder."
        )
    return target


def _checked_tensors(check: Arguments, model: CausalLM, plan: Architecture) -> list[Tensor]:
    """The model's tensors, if `load` would make the same model of them."""
    if paths := adapter_paths(model):
        check.fail(
            f"the model has unmerged adapters, such as {paths[0]}, and a checkpoint cannot hold them. "
            "Merge them first, with jax_ssm.models.merge_lora(model)."
        )
    expected = abstract_model(model.config)
    if faults := list(differences(model, expected, derived_values(expected, tensors_of(expected, plan)))):
        more = [f"And {len(faults) - _FAULTS_SHOWN} more."] if len(faults) > _FAULTS_SHOWN else []
        check.fail("\n  ".join(["a checkpoint cannot hold this model as it is.", *faults[:_FAULTS_SHOWN], *more]))
    return list(in_pieces(tensors_of(model, plan), plan.names))


def _tokenizer_to_keep(staged: Path, target: Path) -> list[str]:
    """The files of two tokenizers are never mixed. A model that brings only chat templates replaces only those."""
    if staging.matching(staged, TOKENIZER):
        return []
    return staging.matching(target, TOKENIZER + (() if staging.matching(staged, CHAT_TEMPLATES) else CHAT_TEMPLATES))


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)


def _write_weights(tensors: Sequence[Tensor], names: Names, folder: Path) -> None:
    shards = list(_shards(tensors))
    tag = secrets.token_hex(4)  # so that a new shard never takes the name of a file that is already there
    weight_map: dict[str, str] = {}
    for i, shard in enumerate(shards):
        file = WEIGHTS if len(shards) == 1 else f"model-{tag}-{i + 1:05}-of-{len(shards):05}.safetensors"
        weight_map |= dict.fromkeys(_write_shard(shard, names, folder / file), file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors)}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


def _write_shard(tensors: Sequence[Tensor], names: Names, path: Path) -> list[str]:
    """Returns the names that it wrote. The host holds only this shard."""
    arrays: dict[str, np.ndarray] = {}
    for tensor in tensors:
        if isinstance(tensor, Stack) and not names.stacked:
            matrices = names.matrices_of(tensor.name, tensor.shape[0])
            arrays |= zip(matrices, tensor.join().reshape(len(matrices), -1, tensor.shape[2]), strict=True)
        else:
            arrays[tensor.name] = tensor.join()
    save_file(arrays, path, metadata={"format": "pt"})
    return list(arrays)


def _shards(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    shard: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard, size = [], 0
        shard.append(tensor)
        size += tensor.nbytes
    yield shard
