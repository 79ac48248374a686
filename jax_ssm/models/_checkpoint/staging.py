"""Replaces the checkpoint in a folder so that, wherever the process dies, a reader finds the old one or the new one.

1. The whole new checkpoint is written to a hidden staging folder inside the folder, with its config last.
2. The folder's own config is removed. This is the commit: a folder without a config stands for the staged checkpoint.
3. The old files are removed, the weights are moved up, and the small files are copied up. The copies leave the staged
   tokenizer whole for readers. This step can be repeated from any point.
4. The config is moved up. Until then other libraries refuse the folder, and so they see no mixture either.
"""

import contextlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from jax_ssm._core.checks import Arguments
from jax_ssm.models._checkpoint.index import INDEX, WEIGHTS, inside, parse_index
from jax_ssm.models._checkpoint.source import COMPANIONS, CONFIG, TEMPLATE_FOLDER

_PREFIX = ".jax_ssm-saving-"


@contextlib.contextmanager
def replacing(folder: Path, config: bytes) -> Iterator[Path]:
    """Gives a staging folder to fill with all but the config, and then makes that the folder's checkpoint."""
    with lock(folder, exclusive=True):
        _recover(folder)
        try:
            staged = folder / f"{_PREFIX}{secrets.token_hex(4)}"
            staged.mkdir()
            yield staged
            _commit(staged, config)
            _publish(staged, folder)
        finally:
            _recover(folder)  # after an error or Ctrl-C too, the folder is an ordinary one


def committed(folder: Path) -> Path | None:
    """The staging folder that holds the checkpoint, if a save has stopped between steps 2 and 4."""
    if (folder / CONFIG).exists():
        return None
    return next((staged for staged in _staging_folders(folder) if (staged / CONFIG).is_file()), None)


@contextlib.contextmanager
def lock(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """Keeps a save apart from loads and other saves, where the file system has locks. It ends with the process."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child would otherwise keep it
        yield


def matching(folder: Path, patterns: Sequence[str]) -> list[str]:
    """The names of the folder's files that match any of these glob patterns."""
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _staging_folders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob(f"{_PREFIX}*") if path.is_dir() and not path.is_symlink())


def _commit(staged: Path, config: bytes) -> None:
    draft = staged / f"{CONFIG}.partial"
    draft.write_bytes(config)
    for path in list(staged.rglob("*")):
        if path.suffix == ".safetensors":
            with contextlib.suppress(PermissionError):  # on a file system without modes
                shutil.copymode(draft, path)  # safetensors makes its files private
        _sync(path)
    _sync(staged)
    draft.replace(staged / CONFIG)
    _sync(staged)
    _sync(staged.parent)
    (staged.parent / CONFIG).unlink(missing_ok=True)


def _recover(folder: Path) -> None:
    """Finishes a save that has committed, and removes what is left of any save."""
    if staged := committed(folder):
        _publish(staged, folder)
    for staged in _staging_folders(folder):
        (staged / CONFIG).unlink(missing_ok=True)  # first, so that a part of the folder never passes for the whole
        shutil.rmtree(staged)


def _publish(staged: Path, folder: Path) -> None:
    """No file is opened for writing where it is, since it may be a link into the hub's cache."""
    _sync(folder)
    for name in (_shards(folder) | {WEIGHTS}) - (_shards(staged) or {WEIGHTS}):
        path = folder / name
        if (os.path.isfile(path) or os.path.islink(path)) and path.parent.resolve().is_relative_to(folder.resolve()):
            path.unlink()
    for path in list(staged.glob("*.safetensors")):
        path.replace(folder / path.name)

    small = (INDEX, *COMPANIONS)
    old, new = ({name: (each / name).read_bytes() for name in matching(each, small)} for each in (folder, staged))
    changed = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
    templates = folder / TEMPLATE_FOLDER
    if templates.is_symlink() and any(name.startswith(TEMPLATE_FOLDER) for name in changed):
        templates.unlink()
        changed |= new.keys()
    for name in sorted(changed):
        (folder / name).unlink(missing_ok=True)
        if name in new:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(new[name])
            _sync(folder / name)
    if templates.is_dir() and not templates.is_symlink() and not any(templates.iterdir()):
        templates.rmdir()

    for each in filter(Path.is_dir, (templates, folder)):
        _sync(each)
    (staged / CONFIG).replace(folder / CONFIG)
    _sync(folder)


def _shards(folder: Path) -> set[str]:
    """The safetensors files within the folder that its index names. An index that is absent or broken names none."""
    try:
        files = parse_index(Arguments("save"), INDEX, (folder / INDEX).read_bytes()).values()
    except (FileNotFoundError, ValueError):
        return set()
    return {name for name in map(inside, files) if name and name.endswith(".safetensors")}


def _sync(path: Path) -> None:
    """Waits for the disk, so that a power cut keeps the order of the steps."""
    if path.is_dir():
        with contextlib.suppress(OSError):  # Windows and some network file systems cannot do this for a folder
            _fsync(path, os.O_RDONLY)
    else:
        _fsync(path, os.O_RDWR)


def _fsync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
