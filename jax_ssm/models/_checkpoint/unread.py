"""Finds the tensors of a checkpoint that `load` leaves unread, and that saving over it would therefore lose."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from jax_ssm._core.checks import Arguments
from jax_ssm.models import _families
from jax_ssm.models._checkpoint.config import Config, parse_json
from jax_ssm.models._checkpoint.folder import open_folder
from jax_ssm.models._checkpoint.index import INDEX, inside, parse_index
from jax_ssm.models._checkpoint.source import CONFIG
from jax_ssm.models._checkpoint.weights import find_weights, open_weights

_UNREADABLE = (ValueError, OSError, ImportError)


def unread_tensors(check: Arguments, path: Path, prefixes: tuple[str, ...]) -> list[str]:
    """The folder's tensors that have one of these prefixes, or one that its own family leaves unread.

    The folder may be empty or damaged, so this takes the names from whatever can be read.
    """
    config: dict[str, Any] = {}
    names: set[str] = set()
    with open_folder(check, path, None) as folder:
        with suppress(*_UNREADABLE):
            config = parse_json(check, CONFIG, folder.read([CONFIG])[CONFIG])
            prefixes += _families.describe(Config(check, config)).names.unread
        if not prefixes:
            return []
        with suppress(*_UNREADABLE):
            index = parse_index(check, INDEX, folder.read([INDEX])[INDEX])
            names |= {name for name, file in index.items() if (shard := inside(file)) and folder.has(shard)}
        with suppress(*_UNREADABLE), open_weights(check, folder, find_weights(check, folder, config)) as tensors:
            names |= {each.name for each in tensors}
    return sorted(name for name in names if name.startswith(prefixes))
