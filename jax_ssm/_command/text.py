"""From a prompt to tokens and from tokens to a stream of text, with a tokenizer of `transformers`."""

import codecs
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedTokenizerBase

from jax_ssm._core.checks import Arguments
from jax_ssm.models._checkpoint.config import parse_json
from jax_ssm.models._checkpoint.folder import open_folder
from jax_ssm.models._checkpoint.source import CHAT_TEMPLATES, CONFIG, TOKENIZER

_SETTINGS = "tokenizer_config.json"
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")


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
                "The Mamba authors' checkpoints use EleutherAI/gpt-neox-20b.",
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


def encode_prompt(check: Arguments, tokenizer: PreTrainedTokenizerBase, prompt: str, chat: bool) -> list[int]:
    try:
        prompt.encode()
    except UnicodeEncodeError as error:  # Python keeps an argument's undecodable bytes as lone surrogates
        check.fail(f"the prompt is not UTF-8, at character {error.start + 1}. Convert it to UTF-8, as iconv does.")
    if not chat:
        return tokenizer.encode(prompt, verbose=False)
    if not tokenizer.chat_template:
        check.fail("the tokenizer has no chat template. Drop --chat.")
    try:
        messages = [{"role": "user", "content": prompt}]
        rendered = str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
    except Exception as error:  # a template is a program, and may raise anything
        check.fail(f"the chat template fails ({type(error).__name__}: {error}).")
    return tokenizer.encode(rendered, add_special_tokens=False, verbose=False)


def stream_text(tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], answer: Iterable[int]) -> Iterator[str]:
    """What `answer` adds to the decoded prompt, in pieces, each as soon as no later token can change it.

    A token's text depends on its neighbours. The first token of a text loses its leading space, a character may span
    tokens, and one stray byte turns a whole run of byte tokens into U+FFFD. So new tokens are decoded together with
    those of the last piece, and a piece ends neither in a byte token nor in U+FFFD. Special tokens have no text.
    """

    def decode(tokens: list[int]) -> str:
        return str(tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def is_byte(token: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(str(tokenizer.convert_ids_to_tokens(token))))

    context, pending = list(prompt), list[int]()
    known = text = decode(context)
    for token in answer:
        pending.append(token)
        before, text = text, decode(context + pending)
        if text == before or text.endswith("\ufffd") or is_byte(token):
            continue
        yield _added(known, text)
        context, pending = pending, []
        known = text = decode(context)
    yield _added(known, text)


def _added(known: str, text: str) -> str:
    """`text` starts with `known`, unless a stray byte has spoiled the prompt's last characters."""
    changes = (i for i, (old, new) in enumerate(zip(known, text, strict=False)) if old != new)
    return text[next(changes, len(known)) :]
