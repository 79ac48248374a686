"""From the engine's outputs to the bodies of replies, whole or as a stream of events."""

import contextlib
import dataclasses
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic_core import to_json

from jax_ssm.serving import Output
from jax_ssm.serving._text import Decoder

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's log-probability for it, since JSON has no infinity


def event(data: Json) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"


class Reply:
    """The choices are numbered as OpenAI does it: the `n` of the first prompt, then those of the second."""

    PREFIX: str
    WHOLE: str  # the names of the objects
    CHUNK: str

    def __init__(self, model: str, prompts: Sequence[Sequence[int]], n: int, decoder: Decoder) -> None:
        self._head = {"id": f"{self.PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._prompts, self._n, self._decoder = prompts, n, decoder
        self._cached: dict[int, int] = {}  # for each choice that has started
        self._new_tokens = 0

    def whole(self, outputs: Iterable[tuple[int, Output]]) -> bytes:
        parts: dict[int, list[Output]] = {}
        for index, output in outputs:
            parts.setdefault(index, []).append(output)
        choices = [self._choice(index, _join(parts[index]), streamed=False) for index in sorted(parts)]
        return to_json(self._head | {"object": self.WHOLE, "choices": choices, "usage": self._usage()})

    def chunk(self, index: int, output: Output) -> bytes:
        """Nothing, if all that the output adds is text that is still held back."""
        is_news = output.text or output.logprobs or output.finish_reason or index not in self._cached
        choice = self._choice(index, output, streamed=True)
        return self._event(choices=[choice]) if is_news else b""

    def usage_chunk(self) -> bytes:
        return self._event(choices=[], usage=self._usage())

    def _event(self, **fields: Any) -> bytes:
        return event({**self._head, "object": self.CHUNK, **fields})

    def _choice(self, index: int, output: Output, streamed: bool) -> Json:
        content = self._content(index, output, streamed, is_first=index not in self._cached)
        self._cached[index] = output.cached_tokens
        self._new_tokens += len(output.tokens)
        return {"index": index, **content, "finish_reason": output.finish_reason}

    def _content(self, index: int, output: Output, streamed: bool, is_first: bool) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        """A prompt counts once, whatever `n` is."""
        prompt_tokens = sum(map(len, self._prompts))
        cached = sum(count for index, count in self._cached.items() if index % self._n == 0)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": prompt_tokens + self._new_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _join(parts: list[Output]) -> Output:
    def joined(name: str) -> Any:
        lists = [values for part in parts if (values := getattr(part, name)) is not None]
        return [value for values in lists for value in values] if lists else None

    names = ("tokens", "logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs")
    return dataclasses.replace(parts[-1], text="".join(part.text for part in parts), **{x: joined(x) for x in names})


def _likeliest_first(top: Mapping[int, float]) -> list[tuple[int, float]]:
    return sorted(top.items(), key=lambda item: -item[1])


def _token_name(data: bytes) -> str:
    """OpenAI spells out the bytes of a token that holds part of a character."""
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode()
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatReply(Reply):
    PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def chunk(self, index: int, output: Output) -> bytes:
        """The role has a chunk of its own. The `openai` client counts log-probabilities in a first chunk twice."""
        if index in self._cached:
            return super().chunk(index, output)
        role = {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return self._event(choices=[role]) + super().chunk(index, output)

    def _content(self, index: int, output: Output, streamed: bool, is_first: bool) -> Json:
        message = {"content": output.text} if streamed else {"role": "assistant", "content": output.text}
        logprobs = None
        if output.logprobs is not None:
            entries = [
                self._entry(token, logprob) | {"top_logprobs": [self._entry(*item) for item in _likeliest_first(top)]}
                for token, logprob, top in zip(output.tokens, output.logprobs, output.top_logprobs or (), strict=True)
            ]
            logprobs = {"content": entries}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._decoder.token_bytes(token)
        return {"token": _token_name(data), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}


class CompletionReply(Reply):
    PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, prompts: Sequence[Sequence[int]], n: int, decoder: Decoder, echoes: Sequence[str] | None
    ) -> None:
        """`echoes` has the text of each prompt, if the choices are to start with it."""
        super().__init__(model, prompts, n, decoder)
        self._echoes = echoes
        self._positions = [0] * (len(prompts) * n)  # how many characters have started in each choice's text

    def _content(self, index: int, output: Output, streamed: bool, is_first: bool) -> Json:
        echo = self._echoes[index // self._n] if self._echoes and is_first else ""
        if output.logprobs is None and output.prompt_logprobs is None:
            return {"text": echo + output.text, "logprobs": None}
        prompt = self._prompts[index // self._n] if output.prompt_logprobs else []
        offsets = self._prompt_offsets(prompt, echo)
        self._positions[index] += len(echo)
        for token in output.tokens:
            data = self._decoder.token_bytes(token)
            offsets.append(_offset(data, self._positions[index]))
            if token not in self._decoder.special:
                self._positions[index] += _characters(data)
        tokens = [*prompt, *output.tokens]
        logprobs = [*(output.prompt_logprobs or ()), *(output.logprobs or ())]
        tops = [*(output.prompt_top_logprobs or ()), *(output.top_logprobs or ())]
        report = {
            "tokens": [_token_name(self._decoder.token_bytes(token)) for token in tokens],
            "token_logprobs": [None if logprob is None else max(logprob, _IMPOSSIBLE) for logprob in logprobs],
            "top_logprobs": [self._top(*each) for each in zip(tokens, logprobs, tops, strict=True)],
            "text_offset": offsets,
        }
        return {"text": echo + output.text, "logprobs": report}

    def _top(self, token: int, logprob: float | None, top: Mapping[int, float] | None) -> dict[str, float] | None:
        """OpenAI adds the token itself. Of tokens that have one name, the likeliest counts."""
        if logprob is None:
            return None
        named: dict[str, float] = {}
        for each, value in _likeliest_first({**(top or {}), token: logprob}):
            named.setdefault(_token_name(self._decoder.token_bytes(each)), max(value, _IMPOSSIBLE))
        return named

    def _prompt_offsets(self, prompt: Sequence[int], text: str) -> list[int]:
        """The tokenizer may have put special tokens and a space before the text."""
        offsets, position = [], 0
        for token in prompt:
            data = self._decoder.token_bytes(token)
            offsets.append(min(_offset(data, position), len(text)))
            if token not in self._decoder.special:
                position += _characters(data if position or text.startswith(" ") else data.removeprefix(b" "))
            elif text.startswith(self._decoder.special[token], position):
                position += _characters(data)
        return offsets


def _offset(data: bytes, started: int) -> int:
    """The index of the character that holds a token's first byte, if `started` characters start before that byte."""
    return max(started - 1, 0) if data and not _characters(data[:1]) else started


def _characters(data: bytes) -> int:
    """How many characters start in these bytes of UTF-8."""
    return sum(byte >> 6 != 0b10 for byte in data)
