"""Finds a checkpoint's files, and lists its tensors without reading them."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open

from jax_ssm._core.checks import Arguments
from jax_ssm.models._checkpoint.config import parse_json

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = "model-*.safetensors"

_CONVERT = """\
jax_ssm does not open pickles such as pytorch_model.bin. If you trust it, convert it once, with PyTorch, in a folder \
that has its config.json:

    import glob, safetensors.torch, torch
    files = [torch.load(name, "cpu", weights_only=True) for name in glob.glob("pytorch_model*.bin")]
    tensors = {key: value.contiguous().clone() for file in files for key, value in file.items()}
    safetensors.torch.save_file(tensors, "model.safetensors")"""


class Stored(NamedTuple):
    """Where a tensor is."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it


def find_folder(check: Arguments, folder_or_hub_id: str | os.PathLike[str], patterns: Sequence[str]) -> Path:
    """The folder itself, or the hub's cache with those of the repository's files that match `patterns`."""
    path = Path(folder_or_hub_id).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        check.fail(f"{path} is a file. Pass the folder that holds it.", NotADirectoryError)
    if not isinstance(folder_or_hub_id, str):
        check.fail(f"there is no folder {path}.", FileNotFoundError)
    try:
        return Path(huggingface_hub.snapshot_download(folder_or_hub_id, allow_patterns=list(patterns)))
    except HFValidationError:
        check.fail(f"{folder_or_hub_id!r} is neither a folder nor a hub id.", FileNotFoundError)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        check.fail(f"{folder_or_hub_id!r} is not a folder, and the hub did not give it: {error}", FileNotFoundError)


def list_tensors(check: Arguments, folder: Path) -> list[Stored]:
    tensors = []
    for file in _weight_files(check, folder):
        try:
            with safe_open(file, "numpy") as shard:
                for name in shard.keys():  # noqa: SIM118 (it is not a mapping)
                    view = shard.get_slice(name)
                    tensors.append(Stored(file, name, tuple(view.get_shape()), view.get_dtype()))
        except SafetensorError as error:
            _explain_damage(check, file, error)
    if not tensors:
        check.fail(f"the safetensors files in {folder} hold no tensor.")
    return tensors


def _weight_files(check: Arguments, folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        check.fail(f"{folder} has neither {WEIGHTS} nor {INDEX}. {_CONVERT}", FileNotFoundError)
    homes = parse_json(check, INDEX, (folder / INDEX).read_bytes()).get("weight_map")
    if not isinstance(homes, dict):
        check.fail(f"{folder / INDEX} has no weight_map from each tensor to its file.")
    for name, file in homes.items():
        if not (folder / str(file)).is_file():
            check.fail(f"{folder} has no {file}, which should hold {name}. Download it again.", FileNotFoundError)
    return [folder / file for file in sorted(set(homes.values()))]


def _explain_damage(check: Arguments, file: Path, error: SafetensorError) -> NoReturn:
    """The library says only that a file is too short. Its header tells which tensor is cut."""
    size = file.stat().st_size
    try:
        with file.open("rb") as stream:
            header = json.loads(stream.read(min(size, int.from_bytes(stream.read(8), "little"))))
            room = size - stream.tell()
        ends = {name: entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"}
        first = min((name for name in ends if ends[name] > room), key=ends.__getitem__)
    except (ValueError, KeyError, TypeError, AttributeError):
        check.fail(f"{file} is not a whole safetensors file ({error}). Download it again.")
    check.fail(f"{file} is truncated: it ends before the end of {first}. Download it again.")
