"""Finds a checkpoint's files, on disk or on the hub."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NoReturn

from jax_ssm._core.checks import Arguments
from jax_ssm.models._checkpoint import staging
from jax_ssm.models._checkpoint.hub import Repository
from jax_ssm.models._checkpoint.index import INDEX, WEIGHTS


class Folder:
    """A checkpoint's files on disk. A name is relative to the folder, with forward slashes."""

    def __init__(self, check: Arguments, path: Path) -> None:
        self.check, self.path = check, path

    def __str__(self) -> str:
        return str(self.path)

    def has(self, name: str) -> bool:
        return self.fetch([name])[0].is_file()

    def is_on_disk(self, name: str) -> bool:
        return self.has(name)

    def find(self, patterns: Sequence[str]) -> list[str]:
        """The names that match any of these glob patterns."""
        return staging.matching(self.path, patterns)

    def fetch(self, names: Sequence[str]) -> list[Path]:
        """Where these files are, after any download."""
        return [self.path / name for name in names]

    def read(self, names: Sequence[str]) -> dict[str, bytes]:
        return {name: path.read_bytes() for name, path in zip(names, self.fetch(names), strict=True)}

    def fail_without(self, what: str, advice: str) -> NoReturn:
        self.check.fail(f"{self} has no {what}. {advice}", FileNotFoundError)


class _StagingFolder(Folder):
    """The checkpoint of a save that was killed after its commit. Some weights may already have moved up a level."""

    def fetch(self, names: Sequence[str]) -> list[Path]:
        sharded = (self.path / INDEX).exists()

        def locate(name: str) -> Path:
            may_have_moved = name.endswith(".safetensors") and sharded == (name != WEIGHTS)
            return (self.path.parent if may_have_moved and not (self.path / name).exists() else self.path) / name

        return list(map(locate, names))


class _HubFolder(Folder):
    def __init__(self, check: Arguments, repository: Repository) -> None:
        self.check, self.repository = check, repository

    def __str__(self) -> str:
        return self.repository.hub_id

    def has(self, name: str) -> bool:
        return name in self.repository.files

    def is_on_disk(self, name: str) -> bool:
        return self.repository.is_cached(name)

    def find(self, patterns: Sequence[str]) -> list[str]:
        def matches(name: str) -> bool:
            return any(fnmatchcase(name, each) and name.count("/") == each.count("/") for each in patterns)

        return sorted(filter(matches, self.repository.files))

    def fetch(self, names: Sequence[str]) -> list[Path]:
        return self.repository.download(names)

    def fail_without(self, what: str, advice: str) -> NoReturn:
        if self.repository.obstacle is None:
            super().fail_without(what, advice)
        self.check.fail(f"the cached copy of {self} has no {what}, and {self.repository.obstacle}", FileNotFoundError)


@contextlib.contextmanager
def open_folder(check: Arguments, folder_or_hub_id: str | os.PathLike[str], revision: str | None) -> Iterator[Folder]:
    """While a folder on disk is open, a save into it waits."""
    if not isinstance(folder_or_hub_id, str | os.PathLike):
        check.fail(f"folder_or_hub_id is a {type(folder_or_hub_id).__name__}. Pass a path or a string.", TypeError)
    if revision is not None and not (isinstance(revision, str) and revision):
        check.fail(f"revision is {revision!r}. Pass a branch, a tag or a commit, as a string.", TypeError)
    path = Path(folder_or_hub_id).expanduser()
    if path.is_dir():
        if revision is not None:
            check.fail(f"revision is {revision!r}, but {path} is a folder, and only a hub id has revisions. Drop it.")
        with staging.lock(path, exclusive=False):
            staged = staging.committed(path)
            yield Folder(check, path) if staged is None else _StagingFolder(check, staged)
    elif path.exists():
        check.fail(f"{path} is a file. Pass the folder that holds it.", NotADirectoryError)
    elif isinstance(folder_or_hub_id, str):
        yield _HubFolder(check, Repository(check, folder_or_hub_id, revision))
    else:
        check.fail(f"there is no folder {path}.", FileNotFoundError)
