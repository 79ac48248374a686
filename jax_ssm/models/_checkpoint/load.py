"""Opens a checkpoint."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from flax import nnx
from jax.typing import DTypeLike

from jax_ssm._core.call import Implementation
from jax_ssm._core.checks import Arguments
from jax_ssm.models import _families
from jax_ssm.models._architecture import Architecture
from jax_ssm.models._checkpoint.abstract import abstract_model, derived_values
from jax_ssm.models._checkpoint.config import Config, parse_json
from jax_ssm.models._checkpoint.folder import open_folder
from jax_ssm.models._checkpoint.matching import by_name, match
from jax_ssm.models._checkpoint.placing import check_room, read_weights
from jax_ssm.models._checkpoint.source import COMPANIONS, CONFIG, Source
from jax_ssm.models._checkpoint.tensors import tensors_of
from jax_ssm.models._checkpoint.weights import Stored, find_weights, open_weights
from jax_ssm.models._families.original import modernize
from jax_ssm.models._layer import Policy
from jax_ssm.models._model import CausalLM
from jax_ssm.nn import MeshAxes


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

    The config is checked before any weight is downloaded, and every name and shape before any weight is read. So is
    the room on the devices. The weights then go there one tensor at a time. Of a multimodal checkpoint, only the
    language model is read.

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
    sharded = mesh_axes is not None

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
            # The layers have checks of their own. No checkpoint's dtype is narrower than this one.
            smallest = abstract_model(config, **{"param_dtype": "bfloat16"} | options)
            check_room(check, tensors_of(smallest, plan), sharded=sharded)

        with open_weights(check, folder, files) as everything:
            listed = [each for each in everything if not each.name.startswith(plan.names.unread)]
            if not listed:
                check.fail(f"the weight files of {folder} hold no tensor of the language model.")
            layers = {number for each in listed for number in re.findall(r"\blayers\.(\d+)\.", each.name)}
            _describe(Config(check, values, len(layers)))  # quicker than building layers that the checkpoint lacks
            stored = by_name(check, listed, plan)
            options.setdefault("param_dtype", _main_dtype(stored))
            model = abstract_model(config, **options)
            tensors = tensors_of(model, plan)
            stored = match(check, tensors, stored, plan.names)
            check_room(check, tensors, sharded=sharded)
            read_weights(check, tensors, stored, sharded=sharded)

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
