"""Turns a prompt into tokens, as a checkpoint's tokenizer files say."""

import datetime
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from jax_ssm._core.checks import Arguments
from jax_ssm.models._checkpoint.config import parse_json

FILES = ("chat_template.jinja", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json")


def open_tokenizer(check: Arguments, folder: Path) -> Tokenizer:
    if not (folder / "tokenizer.json").is_file():
        check.fail(
            f"{folder} has no tokenizer.json. Name a folder or hub id that has one with --tokenizer. "
            "The Mamba authors' checkpoints use EleutherAI/gpt-neox-20b."
        )
    text = (folder / "tokenizer.json").read_text("utf-8-sig")
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library has no class of its own
        check.fail(f"{folder / 'tokenizer.json'} is not a tokenizer: {error}.")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def encode_prompt(check: Arguments, folder: Path, tokenizer: Tokenizer, prompt: str, chat: bool) -> list[int]:
    if not chat:
        return tokenizer.encode(prompt).ids
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            settings |= parse_json(check, name, (folder / name).read_bytes())
    file = folder / "chat_template.jinja"
    template = file.read_text("utf-8-sig") if file.is_file() else settings.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    if not template:
        check.fail(f"{folder} has no chat template. Drop --chat.")
    return tokenizer.encode(_render(check, template, prompt, settings), add_special_tokens=False).ids


def _render(check: Arguments, template: str, prompt: str, settings: Mapping[str, Any]) -> str:
    """With the names that `transformers` gives a template."""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    specials = {name: token for name, token in settings.items() if name.endswith("_token") and token}
    try:
        return jinja.from_string(template).render(
            messages=[{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=lambda message: check.fail(f"the chat template refuses the prompt: {message}"),
            strftime_now=datetime.datetime.now().strftime,
            **{name: token["content"] if isinstance(token, dict) else token for name, token in specials.items()},
        )
    except jinja2.TemplateError as error:
        check.fail(f"the chat template fails: {error}")
