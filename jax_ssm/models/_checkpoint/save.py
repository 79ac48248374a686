"""Writes a checkpoint."""

import json
import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from safetensors.numpy import save_file

from jax_ssm._core.checks import Arguments
from jax_ssm.models import _families
from jax_ssm.models._checkpoint.config import Config
from jax_ssm.models._checkpoint.folder import CONFIG, INDEX, SHARDS, WEIGHTS
from jax_ssm.models._checkpoint.tensors import Tensor, tensors_of
from jax_ssm.models._model import CausalLM

_SHARD_BYTES = 4 << 30


def save(model: CausalLM, folder: str | os.PathLike[str]) -> None:
    """Writes what `transformers` and `load` both open, with the tokenizer and generation config of the model's source.

    The weights keep their dtypes. A checkpoint that is already in `folder` stays as it is until the new one is wholly
    on disk, and other files are left alone.
    """
    check = Arguments("save")
    if not isinstance(model, CausalLM):
        check.fail(f"model is a {type(model).__name__}. Pass a CausalLM, and then the folder.", TypeError)
    if not all(x.is_fully_addressable for x in jax.tree.leaves(model) if isinstance(x, jax.Array)):
        check.fail("the model is spread over several processes. Store it with Orbax, and save it from one process.")
    config = model.config
    tensors = tensors_of(model, _families.describe(Config(check, config)).names)
    dtype = jnp.dtype(model.embed.embedding.dtype).name
    config |= {"dtype": dtype} | ({"torch_dtype": dtype} if "torch_dtype" in config else {})
    files = {**dict(model.source.files), CONFIG: json.dumps(config, indent=2).encode()}

    target = Path(folder).expanduser()
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target) as name:
        staged = Path(name)
        for file, data in files.items():
            (staged / file).write_bytes(data)
        _write_weights(tensors, staged)
        for path in staged.iterdir():
            path.chmod((staged / CONFIG).stat().st_mode)  # safetensors makes its files private
            with path.open("r+b") as stream:
                os.fsync(stream.fileno())
        _publish(staged, target, list(files))


def _write_weights(tensors: Sequence[Tensor], folder: Path) -> None:
    shards = list(_shards(tensors))
    tag = secrets.token_hex(4)  # so that no new shard replaces one that the old index still names
    homes: dict[str, str] = {}
    for i, shard in enumerate(shards):
        file = WEIGHTS if len(shards) == 1 else f"model-{tag}-{i + 1:05}-of-{len(shards):05}.safetensors"
        save_file({tensor.name: tensor.join() for tensor in shard}, folder / file, metadata={"format": "pt"})
        homes |= {tensor.name: file for tensor in shard}
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors)}, "weight_map": homes}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


def _shards(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    shard: list[Tensor] = []
    for tensor in tensors:
        if shard and sum(each.nbytes for each in (*shard, tensor)) > _SHARD_BYTES:
            yield shard
            shard = []
        shard.append(tensor)
    yield shard


def _publish(staged: Path, target: Path, small: Sequence[str]) -> None:
    """Readers take `WEIGHTS` if it is there and otherwise `INDEX`, so one rename or unlink switches all the weights."""
    entry, other = (INDEX, WEIGHTS) if (staged / INDEX).exists() else (WEIGHTS, INDEX)
    old_shards = list(target.glob(SHARDS))
    old_files = {name: (target / name).read_bytes() for name in small if (target / name).exists()}
    try:
        for name in [*(path.name for path in staged.glob(SHARDS)), *small, entry]:
            os.replace(staged / name, target / name)
        (target / other).unlink(missing_ok=True)
    except BaseException:
        if (staged / entry).exists() or (entry == INDEX and (target / WEIGHTS).exists()):  # the old weights still count
            for name, data in old_files.items():
                (target / name).write_bytes(data)
        raise
    for path in old_shards:
        path.unlink()
