"""Reads documents and chat transcripts, and says where a file is wrong."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

ROLES = ("system", "developer", "user", "assistant", "tool")
FORM = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'


class BadData(Exception):
    """A fault in the user's files. The message says where it is."""


class Transcript(NamedTuple):
    where: str  # the file and the line
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    answers: list[int]  # the indices of the messages to learn


def read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise BadData(str(error)) from None
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise BadData(f"{path} is not UTF-8, on line {line} ({error.reason}). Save it as UTF-8.") from None
    if "\0" in text:
        raise BadData(f"{path} holds NUL characters, as UTF-16 and binary files do. Save it as UTF-8 text.")
    return text


def read_transcripts(path: Path) -> Iterator[Transcript]:
    """The transcripts of a file in JSON Lines. Blank lines are skipped."""
    # `splitlines` would also split at characters that a JSON string may hold, such as U+2028.
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    if not lines:
        raise BadData(f"{path} is empty. Each line must be a transcript, as in {FORM}")
    for number, line in lines:
        yield _transcript(f"{path}, line {number}", line)


def _transcript(where: str, line: str) -> Transcript:
    if line.lstrip().startswith("["):
        raise BadData(f"{where} starts a JSON array. Put each transcript on a line of its own, as in {FORM}")
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise BadData(
            f"{where} is not JSON ({error.msg}, column {error.colno}). Each line must be one transcript, as in {FORM}"
        ) from None
    except UnicodeEncodeError as error:
        raise BadData(
            f"{where} holds {error.object[error.start]!a}, which is half of a character. Remove it."
        ) from None
    if not (isinstance(record, dict) and isinstance(record.get("messages"), list)):
        raise BadData(f'{where} has no list named "messages". Each line must be one transcript, as in {FORM}')
    tools = record.get("tools") or None
    if not (tools is None or (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools))):
        raise BadData(f'{where}: "tools" must be a list of objects.')

    messages = [_message(f"{where}, message {i}", each) for i, each in enumerate(record["messages"], 1)]
    # An opening greeting has no prompt to be learnt from.
    answers = [i for i, each in enumerate(messages) if i and each["role"] == "assistant" and each.get("weight") != 0]
    if not answers:
        raise BadData(f"{where} has nothing to learn. It needs a prompt, and then a message of the assistant.")
    return Transcript(where, messages, tools, answers)


def _message(where: str, message: Any) -> dict[str, Any]:
    """A message of OpenAI's or `transformers`' form, as the server would give it to the chat template."""
    if not isinstance(message, dict):
        raise BadData(f'{where} must be an object with a "role" and a "content".')
    if (role := str(message.get("role")).strip().lower()) not in ROLES:
        raise BadData(f'{where}: "role" is {json.dumps(message.get("role"))}, but must be one of {", ".join(ROLES)}.')
    if message.get("weight") not in (None, 0, 1):
        raise BadData(f'{where}: "weight" is {json.dumps(message["weight"])}, but must be 0 or 1.')
    # An export from a table gives every message every key, and templates ask only whether a key is there.
    message = {key: value for key, value in message.items() if value not in (None, [])}
    if "tool_calls" in message:
        message = {"content": ""} | message | {"tool_calls": _tool_calls(where, message["tool_calls"])}
    content = message.get("content")
    if content is None:
        raise BadData(f'{where} has no "content".')
    if isinstance(content, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadData(f'{where}: "content" is {json.dumps(content):.60}, but must be a string or a list of text parts.')
    return message | {"role": "system" if role == "developer" else role, "content": content}


def _tool_calls(where: str, calls: Any) -> list[dict[str, Any]]:
    """OpenAI's form holds the arguments as JSON in a string, which a template would quote again."""

    def parsed(function: dict[str, Any]) -> dict[str, Any]:
        given = function.get("arguments", {})
        return {"name": str(function["name"]), "arguments": json.loads(given) if isinstance(given, str) else given}

    try:
        return [call | {"function": parsed(call["function"])} for call in calls]
    except (AttributeError, KeyError, TypeError, ValueError):
        form = '[{"type": "function", "function": {"name": "...", "arguments": {...}}}]'
        raise BadData(f'{where}: "tool_calls" must be as in {form}.') from None
