"""Opens a checkpoint."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from safetensors import safe_open
from tqdm.auto import tqdm

from jax_ssm._core.call import Implementation
from jax_ssm._core.checks import Arguments
from jax_ssm.models import _families
from jax_ssm.models._architecture import Architecture
from jax_ssm.models._checkpoint.config import Config, parse_json
from jax_ssm.models._checkpoint.folder import CONFIG, INDEX, SHARDS, WEIGHTS, Stored, find_folder, list_tensors
from jax_ssm.models._checkpoint.source import COMPANIONS
from jax_ssm.models._checkpoint.tensors import HEAD, Tensor, tensors_of
from jax_ssm.models._families.original import modernize
from jax_ssm.models._model import CausalLM
from jax_ssm.nn import MeshAxes
from jax_ssm.nn._projection import Settings

_DTYPES = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16, "F64": jnp.float32}
_DERIVED = ".rotary_emb.inv_freq"  # older checkpoints store this, though it follows from the config


def load(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    mesh_axes: MeshAxes | None = None,
    remat: bool = False,
    implementation: Implementation = None,
) -> CausalLM:
    """Opens a safetensors checkpoint in the form of `transformers`, or of the Mamba authors' code.

    Every name and shape is checked before any weight is read. The weights then go to the devices one tensor at a time.

    Args:
      folder_or_hub_id: A folder with a `config.json`, or a name on the Hugging Face hub.
      dtype: To compute in; by default `param_dtype`.
      param_dtype: To hold the weights in; by default as in the checkpoint.
      mesh_axes: How to shard the weights. Call this under `jax.set_mesh`.
      remat: Whether the backward pass recomputes each layer, to keep only the layers' inputs.
      implementation: As for the ops.
    """
    check = Arguments("load")
    folder = find_folder(check, folder_or_hub_id, [CONFIG, WEIGHTS, INDEX, SHARDS, *COMPANIONS])
    if not (folder / CONFIG).is_file():
        check.fail(f"{folder} has no {CONFIG}. Pass the folder of a checkpoint.", FileNotFoundError)
    listed = list_tensors(check, folder)
    layers = {number for each in listed for number in re.findall(r"\blayers\.(\d+)\.", each.name)}
    config = Config(check, parse_json(check, str(folder / CONFIG), (folder / CONFIG).read_bytes()), len(layers))
    config = dataclasses.replace(config, values=modernize(config))
    plan = _families.describe(config)
    stored = _by_name(check, listed, plan)

    if param_dtype is None:
        param_dtype = _DTYPES[max(stored.values(), key=lambda each: np.prod(each.shape)).dtype]

    def build() -> CausalLM:
        settings = Settings(dtype, param_dtype, mesh_axes, implementation)
        return CausalLM(config.values, **vars(settings), remat=remat, rngs=nnx.Rngs(0))

    model = nnx.eval_shape(build)
    tensors = tensors_of(model, plan.names)
    _check_tensors(check, tensors, stored)
    _read_weights(tensors, stored, sharded=mesh_axes is not None)
    if jax.tree.leaves(nnx.state(model, nnx.Not(nnx.Param))):  # such as RoPE's frequencies, which no checkpoint holds
        nnx.update(model, jax.jit(lambda: nnx.state(build(), nnx.Not(nnx.Param)))())
    files = tuple((name, (folder / name).read_bytes()) for name in COMPANIONS if (folder / name).is_file())
    model.source = dataclasses.replace(model.source, files=files)
    return model


def _by_name(check: Arguments, listed: Sequence[Stored], plan: Architecture) -> dict[str, Stored]:
    """The stored tensors by the names that `save` would write."""
    stored: dict[str, Stored] = {}
    for each in listed:
        name = each.name
        if name.endswith(_DERIVED):
            continue
        for alias, usual in plan.names.aliases.items():
            name = usual + name.removeprefix(alias) if name.startswith(alias) else name
        if each.dtype not in _DTYPES:
            check.fail(f"{each.name} has dtype {each.dtype}, but quantised weights are not supported.")
        if name in stored:
            check.fail(f"the checkpoint holds {name} twice: in {stored[name].file.name} and in {each.file.name}.")
        stored[name] = each

    if plan.tied and HEAD in stored:  # a tied pair may be stored under either name, or under both
        head = stored.pop(HEAD)
        embedding = stored.setdefault(f"{plan.names.embed}.weight", head)
        if embedding != head and not np.array_equal(_read(head), _read(embedding)):
            check.fail(f"{HEAD} differs from {embedding.name}, but the config ties them. Untie them in the config.")
    return stored


def _check_tensors(check: Arguments, tensors: Sequence[Tensor], stored: Mapping[str, Stored]) -> None:
    needed = [tensor.name for tensor in tensors]
    if missing := [name for name in needed if name not in stored]:
        check.fail(f"the checkpoint lacks {_some(missing)}, which its config calls for.")
    if extra := sorted(stored.keys() - needed):
        check.fail(f"the checkpoint has {_some(extra)}, which its config has no place for.")
    for tensor in tensors:
        name, shape = stored[tensor.name].name, stored[tensor.name].shape
        if shape != tensor.shape:
            check.fail(f"{name} has shape {shape}, but the sizes in the config make it {tensor.shape}.")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _read_weights(tensors: Sequence[Tensor], stored: Mapping[str, Stored], sharded: bool) -> None:
    total = sum(tensor.nbytes for tensor in tensors)
    with tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, leave=False, delay=0.5) as progress:
        for tensor in tensors:
            for part, value in zip(tensor.parts, tensor.split(_read(stored[tensor.name])), strict=True):
                part.set_raw_value(_place(value.astype(part.dtype, copy=False), part, sharded).block_until_ready())
            progress.update(tensor.nbytes)


def _read(stored: Stored) -> np.ndarray:
    with safe_open(stored.file, "numpy") as shard:
        return shard.get_tensor(stored.name)


def _place(value: np.ndarray, parameter: nnx.Param, sharded: bool) -> Array:
    if not sharded:
        return jax.device_put(value)
    sharding = NamedSharding(jax.sharding.get_mesh(), PartitionSpec(*parameter.get_metadata("out_sharding")))
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)
