"""Lists the tensors in a checkpoint's files, without reading their values."""

import contextlib
import importlib
import json
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jax_ssm._core.checks import Arguments
from jax_ssm.models._checkpoint.folder import Folder
from jax_ssm.models._checkpoint.index import ENTRY_POINTS, WEIGHTS_KEY, inside, parse_index

_SAFETENSORS_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


class Stored(NamedTuple):
    """A tensor in a file."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # as NumPy spells it, if it is a float of 16 bits or more
    read: Callable[[], np.ndarray]


class WeightFiles(NamedTuple):
    names: Sequence[str]
    pickled: bool


def find_weights(
    check: Arguments, folder: Folder, config: Mapping[str, Any], unread: tuple[str, ...] = ()
) -> WeightFiles:
    """Says which files hold the weights, and downloads none of them.

    It leaves out a shard in which every tensor's name has one of the prefixes `unread`.
    """
    candidates: Sequence[str] = ENTRY_POINTS
    if (named := config.get(WEIGHTS_KEY)) is not None:
        if (name := inside(named)) is None:
            check.fail(f"the config's {WEIGHTS_KEY} is {json.dumps(named)}, which is not a file within the checkpoint.")
        candidates = [name]
    entry = next(filter(folder.has, candidates), None)
    if entry is None:
        folder.fail_without(f"weights ({', '.join(candidates)})", "Pass a checkpoint in the form of transformers.")
    names = _shards(check, folder, entry, unread) if entry.endswith(".index.json") else [entry]
    pickled = ".safetensors" not in entry
    if pickled:
        _import_torch(check, entry)
    return WeightFiles(names, pickled)


@contextlib.contextmanager
def open_weights(check: Arguments, folder: Folder, files: WeightFiles) -> Iterator[list[Stored]]:
    """Each file is opened once, so its list of tensors is parsed once."""
    with contextlib.ExitStack() as stack:
        tensors: list[Stored] = []
        for path in folder.fetch(files.names):
            tensors += _open_pickle(check, path) if files.pickled else _open_safetensors(check, path, stack)
        if not tensors:
            check.fail(f"the weight files of {folder} hold no tensor.")
        yield tensors


def _shards(check: Arguments, folder: Folder, index: str, unread: tuple[str, ...]) -> list[str]:
    names: set[str] = set()
    for tensor, file in parse_index(check, index, folder.read([index])[index]).items():
        if tensor.startswith(unread):
            continue
        name = inside(file)
        if name is None:
            check.fail(f"{index} puts {tensor} in {json.dumps(file)}, which is not a file within the checkpoint.")
        if name not in names and not folder.has(name):
            folder.fail_without(f"{name}, which should hold {tensor}", "Download it again.")
        names.add(name)
    return sorted(names)


def _open_safetensors(check: Arguments, file: Path, stack: contextlib.ExitStack) -> Iterator[Stored]:
    try:
        # The pages of a mapped file would count as this process's memory until the file is closed.
        shard = stack.enter_context(safe_open(file, "numpy", backend="pread"))
    except SafetensorError as error:
        _explain_damage(check, file, error)
    for name in shard.keys():  # noqa: SIM118 (it is not a mapping)
        view = shard.get_slice(name)
        dtype = _SAFETENSORS_DTYPES.get(view.get_dtype(), view.get_dtype())
        yield Stored(file, name, tuple(view.get_shape()), dtype, partial(shard.get_tensor, name))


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


def _import_torch(check: Arguments, name: str) -> Any:
    advice = 'Install it: pip install "torch>=2.6". The build for the CPU is enough.'
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        check.fail(f"the weights are in {name}, and reading that needs PyTorch. {advice}", ModuleNotFoundError)
    if torch.__version__ < "2.6":  # compared as versions. Before this one, a file could get round `weights_only`.
        check.fail(f"PyTorch {torch.__version__} cannot read {name} safely (CVE-2025-32434). {advice}", ImportError)
    return torch


def _open_pickle(check: Arguments, file: Path) -> Iterator[Stored]:
    torch = _import_torch(check, file.name)
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        check.fail(f"{file} is damaged, or holds objects besides tensors, which could run code. It was not opened.")
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        check.fail(f"{file} is not a whole PyTorch file ({type(error).__name__}). Download it again.")
    if not isinstance(tensors, dict):
        check.fail(f"{file} holds a {type(tensors).__name__}, but must hold a model's state_dict().")

    def read(tensor: Any) -> np.ndarray:
        copy = tensor.detach().clone()  # JAX may keep the memory that it is given, which must not be the file's
        return copy.view(torch.int16).numpy().view(jnp.bfloat16) if copy.dtype == torch.bfloat16 else copy.numpy()

    for name, tensor in tensors.items():
        if not (isinstance(name, str) and isinstance(tensor, torch.Tensor)):
            check.fail(f"{name!r} in {file} is a {type(tensor).__name__}, but the file must hold a state_dict().")
        yield Stored(file, name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), partial(read, tensor))
