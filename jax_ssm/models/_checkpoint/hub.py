"""Downloads files from the Hugging Face hub into its usual cache."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download

from jax_ssm._core.checks import Arguments

_PARALLEL_DOWNLOADS = 8


class Repository:
    """One commit of a model on the hub. Where the hub does not answer, it is the part that the cache holds.

    The handlers catch `Exception` because a network error's class depends on the HTTP library, which each major release
    of `huggingface_hub` has changed.

    Attributes:
      files: The names of its files.
      snapshot: Its folder in the cache, which is known once a file is there.
      obstacle: Why only the cache is used, if so.
    """

    def __init__(self, check: Arguments, hub_id: str, revision: str | None) -> None:
        self.check, self.hub_id, self.revision = check, hub_id, revision
        self.snapshot: Path | None = None
        self.obstacle: str | None = None
        try:
            info = HfApi().model_info(hub_id, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except errors.HFValidationError:
            check.fail(f"{hub_id!r} is neither a folder nor a hub id.", FileNotFoundError)
        except Exception as error:
            self.obstacle = self._explain(error)
        if self.obstacle is None:
            self.files = {file.rfilename for file in info.siblings or ()}
        else:
            self.snapshot = folder = self._cached_snapshot()
            self.files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}

    def is_cached(self, name: str) -> bool:
        return self.snapshot is not None and (self.snapshot / name).is_file()

    def download(self, names: Sequence[str]) -> list[Path]:
        if not names:
            return []
        if self.snapshot is None:
            # Asking by the revision's name makes the cache record its commit, which is how it is found offline.
            self.snapshot = self._download(names[0], self.revision).parents[len(PurePosixPath(names[0]).parts) - 1]
        commit = self.snapshot.name  # all files come from it, even if the branch moves meanwhile
        missing = [name for name in names if not self.is_cached(name)]
        pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        try:
            list(pool.map(lambda name: self._download(name, commit), missing))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [self.snapshot / name for name in names]

    def _download(self, name: str, revision: str | None) -> Path:
        try:
            return Path(hf_hub_download(self.hub_id, name, revision=revision))
        except Exception as error:
            reason = self._explain(error)
        self.check.fail(f"could not download {name} of {self.hub_id}: {reason}", OSError)

    def _cached_snapshot(self) -> Path:
        try:
            # With no pattern, a snapshot that lacks some of the repository's files is accepted.
            return Path(
                snapshot_download(self.hub_id, revision=self.revision, allow_patterns=[], local_files_only=True)
            )
        except errors.LocalEntryNotFoundError:
            pass
        self.check.fail(f"{self.hub_id!r} is not a folder or in the cache, and {self.obstacle}", FileNotFoundError)

    def _explain(self, error: Exception) -> str:
        """In one line."""
        if isinstance(error, errors.GatedRepoError):
            return "the model is gated. Ask for access on its page on the hub, and run `hf auth login`."
        if isinstance(error, errors.RepositoryNotFoundError):
            return "the hub has no such model. Check the name or, if the model is private, run `hf auth login`."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"the hub has no revision {self.revision!r} of it. Pass a branch, a tag or a commit."
        if isinstance(error, errors.OfflineModeIsEnabled):
            return "HF_HUB_OFFLINE is set. Unset it to download."
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        detail = str(cause).strip().partition("\n")[0].rstrip(".")
        return f"the request to the hub failed ({type(cause).__name__}: {detail})."


def is_snapshot(folder: Path) -> bool:
    """Whether this is the cache's own copy of a commit."""
    parent = folder.resolve().parent
    return parent.name == "snapshots" and parent.parent.name.startswith("models--")
