"""Opens a checkpoint."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from jax_ssm._core.call import Implementation
from jax_ssm._core.checks import Arguments
from jax_ssm.models import _families
from jax_ssm.models._architecture import Architecture
from jax_ssm.models._checkpoint.abstract import abstract_model, derived_values
from jax_ssm.models._checkpoint.config import Config, parse_json
from jax_ssm.models._checkpoint.differences import DTYPES
from jax_ssm.models._checkpoint.folder import open_folder
from jax_ssm.models._checkpoint.source import COMPANIONS, CONFIG, Source
from jax_ssm.models._checkpoint.tensors import HEAD, tensors_of
from jax_ssm.models._checkpoint.weights import Stored, find_weights, open_weights
from jax_ssm.models._families.original import modernize
from jax_ssm.models._layer import Policy
from jax_ssm.models._model import CausalLM
from jax_ssm.nn import MeshAxes
from jax_ssm.nn._tensor import Tensor

_DERIVED = ".rotary_emb.inv_freq"  # older checkpoints store this, though it follows from the config


def load(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    mesh_axes: MeshAxes | None = None,
    remat: bool | Policy = False,
    implementation: Implementation = None,
) -> CausalLM:
    """Opens a checkpoint in the form of `transformers`, or of the Mamba authors' code.

    The config is checked before any weight is downloaded, and every name and shape before any weight is read. The
    weights then go to the devices one tensor at a time. Of a multimodal checkpoint, only the language model is read.

    Args:
      folder_or_hub_id: A folder with a `config.json`, or a name on the Hugging Face hub.
      revision: With a hub id, a branch, a tag or a commit; by default the main branch.
      dtype: To compute in; by default `param_dtype`.
      param_dtype: To hold the weights in; by default as in the checkpoint.
      mesh_axes: How to shard the weights. Call this under `jax.set_mesh`.
      remat: Whether the backward pass recomputes each layer, to keep only the layers' inputs. A policy of
        `jax.checkpoint` also keeps what it chooses.
      implementation: As for the ops.
    """
    check = Arguments("load")
    given = {"dtype": dtype, "param_dtype": param_dtype, "mesh_axes": mesh_axes, "implementation": implementation}
    options = {name: value for name, value in given.items() if value is not None} | {"remat": remat}
    for name in sorted(options.keys() & {"dtype", "param_dtype"}):
        check.floating_dtype(name, options[name])

    with open_folder(check, folder_or_hub_id, revision) as folder:
        if not folder.has(CONFIG):
            folder.fail_without(CONFIG, "Pass the folder or hub id of a checkpoint.")
        values = parse_json(check, f"{folder}/{CONFIG}", folder.read([CONFIG])[CONFIG])
        config, plan = _describe(Config(check, values))
        # These come before the weights, so that a cache which has the weights has them too.
        companions = tuple(folder.read(folder.find(COMPANIONS)).items())
        Source(json.dumps(config), companions).end_tokens(check)
        files = find_weights(check, folder, config, plan.names.unread)
        if not all(map(folder.is_on_disk, files.names)):
            abstract_model(config, **options)  # the layers have checks of their own

        with open_weights(check, folder, files) as everything:
            listed = [each for each in everything if not each.name.startswith(plan.names.unread)]
            if not listed:
                check.fail(f"the weight files of {folder} hold no tensor of the language model.")
            layers = {number for each in listed for number in re.findall(r"\blayers\.(\d+)\.", each.name)}
            _describe(Config(check, values, len(layers)))  # quicker than building layers that the checkpoint lacks
            stored = _by_name(check, listed, plan)
            options.setdefault("param_dtype", _main_dtype(stored))
            model = abstract_model(config, **options)
            tensors = tensors_of(model, plan)
            for tensor in tensors:
                _join_pieces(check, stored, tensor.name, plan.names.pieces_of(tensor.name))
            _check_tensors(check, tensors, stored)
            _read_weights(tensors, stored, sharded=mesh_axes is not None)

    nnx.update(model, derived_values(model, tensors, **options))
    model.source = dataclasses.replace(model.source, files=companions)
    return model


def _describe(config: Config) -> tuple[dict[str, Any], Architecture]:
    """The config's values in the form of `transformers`, and what they describe."""
    values = _families.language_model(dataclasses.replace(config, values=modernize(config)))
    return values, _families.describe(dataclasses.replace(config, values=values))


def _main_dtype(stored: Mapping[str, Stored]) -> str:
    name = max(stored.values(), key=lambda each: math.prod(each.shape)).dtype
    return "float32" if name == "float64" else name


def _by_name(check: Arguments, listed: Sequence[Stored], plan: Architecture) -> dict[str, Stored]:
    """The stored tensors by the names that `save` would write."""
    stored: dict[str, Stored] = {}
    for each in listed:
        name = plan.names.usual_spelling(each.name)
        if name.endswith(_DERIVED):
            continue
        if each.dtype not in DTYPES:
            check.fail(f"{each.name} has dtype {each.dtype}, but quantised weights are not supported.")
        if name in stored:
            check.fail(f"the checkpoint holds {name} twice: in {stored[name].file.name} and in {each.file.name}.")
        stored[name] = each

    if plan.tied and HEAD in stored:  # a tied pair may be stored under either name, or under both
        head = stored.pop(HEAD)
        embedding = stored.setdefault(f"{plan.names.embed}.weight", head)
        if embedding is not head and not np.array_equal(head.read(), embedding.read()):
            check.fail(f"{HEAD} differs from {embedding.name}, but the config ties them. Untie them in the config.")
    return stored


def _join_pieces(check: Arguments, stored: dict[str, Stored], name: str, pieces: Sequence[str]) -> None:
    """Puts the tensor in place of its pieces. `transformers` cuts equal pieces, whatever the sizes of the parts."""
    if name in stored or stored.keys().isdisjoint(pieces):
        return
    if missing := [piece for piece in pieces if piece not in stored]:
        check.fail(f"the checkpoint lacks {_some(missing)}, which its config calls for.")
    first, *_ = found = [stored.pop(piece) for piece in pieces]
    label = " + ".join(each.name for each in found)
    if not all(each.shape and each.shape[1:] == first.shape[1:] for each in found):
        check.fail(f"{label} have shapes {[each.shape for each in found]}, which cannot be joined along axis 0.")
    shape = (sum(each.shape[0] for each in found), *first.shape[1:])
    stored[name] = first._replace(name=label, shape=shape, read=lambda: np.concatenate([x.read() for x in found]))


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
            for part, value in zip(tensor.parts, tensor.split(stored[tensor.name].read()), strict=True):
                part.set_raw_value(_place(value.astype(part.dtype, copy=False), part, sharded).block_until_ready())
            progress.update(tensor.nbytes)


def _place(value: np.ndarray, variable: nnx.Variable, sharded: bool) -> Array:
    if not sharded:
        return jax.device_put(value)
    sharding = NamedSharding(jax.sharding.get_mesh(), PartitionSpec(*variable.get_metadata("out_sharding", ())))
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)
