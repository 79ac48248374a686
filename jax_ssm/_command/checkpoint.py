"""Opens the model and the tokenizer that a command names."""

import argparse
import codecs
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
import transformers
from transformers import PreTrainedTokenizerBase

from jax_ssm._core.checks import Arguments
from jax_ssm.models import CausalLM, load
from jax_ssm.models._checkpoint.config import parse_json
from jax_ssm.models._checkpoint.folder import open_folder
from jax_ssm.models._checkpoint.source import CHAT_TEMPLATES, CONFIG, TOKENIZER
from jax_ssm.nn import MeshAxes

_SETTINGS = "tokenizer_config.json"


def keep_compiled_programs() -> None:
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "jax_ssm"))


def named_model(arguments: argparse.Namespace, mesh_axes: MeshAxes | None = None) -> CausalLM:
    return load(
        arguments.model,
        revision=arguments.revision,
        param_dtype=arguments.dtype,
        mesh_axes=mesh_axes,
        implementation=arguments.implementation,
    )


def named_tokenizer(check: Arguments, arguments: argparse.Namespace) -> PreTrainedTokenizerBase:
    if arguments.tokenizer:
        return open_tokenizer(check, arguments.tokenizer, None)
    return open_tokenizer(check, arguments.model, arguments.revision)


def open_tokenizer(check: Arguments, folder_or_hub_id: str, revision: str | None) -> PreTrainedTokenizerBase:
    """Never runs a checkpoint's own code."""
    with open_folder(check, folder_or_hub_id, revision) as folder:
        # `AutoTokenizer` rebuilds a tokenizer from its class's defaults, which do not suit every checkpoint. So it gets
        # only those that lack the whole description in tokenizer.json. Given no vocabulary, it would make an empty one.
        whole = folder.has("tokenizer.json")
        if not (whole or folder.has("tokenizer.model") or (folder.has("vocab.json") and folder.has("merges.txt"))):
            folder.fail_without(
                "tokenizer.json",
                "Name a folder or hub id that has one with --tokenizer. "
                "Of the Mamba authors' checkpoints, those of Mamba and Mamba-2 use EleutherAI/gpt-neox-20b, "
                "and those of Mamba-3 use meta-llama/Llama-3.1-8B.",
            )
        files = folder.read(folder.find([*TOKENIZER, *CHAT_TEMPLATES, *([] if whole else [CONFIG])]))
    if _SETTINGS in files:
        files[_SETTINGS] = _plain_settings(parse_json(check, f"{folder}/{_SETTINGS}", files[_SETTINGS]))
    kind = transformers.PreTrainedTokenizerFast if whole else transformers.AutoTokenizer
    with tempfile.TemporaryDirectory() as copy:
        for name, data in files.items():
            Path(copy, name).parent.mkdir(exist_ok=True)
            # `transformers` refuses a byte order mark in JSON, and would put a template's into the prompt.
            Path(copy, name).write_bytes(data.removeprefix(codecs.BOM_UTF8))
        try:
            return kind.from_pretrained(copy, local_files_only=True, trust_remote_code=False)
        except Exception as error:  # `tokenizers` has no class of its own
            reason = str(error).replace(copy, str(folder))
            check.fail(f"the tokenizer of {folder} does not load ({type(error).__name__}: {reason}).")


def _plain_settings(settings: dict[str, Any]) -> bytes:
    """Gives each special token the tag that `transformers` requires, and drops paths from the author's machine."""
    kept = {
        name: value | {"__type": "AddedToken"} if name.endswith("_token") and isinstance(value, dict) else value
        for name, value in settings.items()
        if not name.endswith("_file")
    }
    return json.dumps(kept).encode()
