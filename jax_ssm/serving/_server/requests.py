"""The bodies of requests, and the `Sampling` that each asks for."""

import codecs
import dataclasses
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError, model_validator

from jax_ssm._core.checks import Arguments
from jax_ssm._ops.sample.settings import MAX_LOGPROBS
from jax_ssm.models._checkpoint.config import parse_json
from jax_ssm.models._checkpoint.source import GENERATION_CONFIG, Source
from jax_ssm.serving._sampling import Sampling
from jax_ssm.serving._server.errors import APIError, bad_request

_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


def default_sampling(check: Arguments, source: Source) -> Sampling:
    """The checkpoint's generation config, over OpenAI's defaults."""
    config = parse_json(check, GENERATION_CONFIG, dict(source.files).get(GENERATION_CONFIG, "{}"))
    given = {name: config[name] for name in (*_SETTINGS, "max_new_tokens") if config.get(name) is not None}
    if config.get("do_sample") is False:
        given["temperature"] = 0.0
    try:
        return _replace(Sampling(temperature=1.0), given)
    except (TypeError, ValueError) as error:
        check.fail(f"in {GENERATION_CONFIG}, {bad_request(error)}")


def _replace(sampling: Sampling, given: dict[str, Any]) -> Sampling:
    """Also takes the ways in which OpenAI, `transformers` and vLLM write no top-k, and the likeliest token alone."""
    if given.get("top_k") in (0, -1):
        given = given | {"top_k": None}
    if given.get("top_p") == 0:
        given = given | {"top_p": None, "top_k": 1}
    return dataclasses.replace(sampling, **given)


class _Object(BaseModel):
    """A null is the same as no field. An unknown field is refused, since it may be meant to change the answer."""

    model_config = ConfigDict(strict=True)
    IGNORED: ClassVar[tuple[str, ...]] = ()  # fields that change no answer
    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = {}  # unsupported fields, with the values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("Input should be an object")
        given = {name: value for name, value in fields.items() if value is not None}
        known = {*cls.model_fields, *cls.IGNORED}
        for name, value in given.items():
            if name not in known and value not in cls.NEUTRAL.get(name, ()):
                raise APIError(400, f"{name:.100} is not supported. Leave it out.", name[:100], "unsupported_parameter")
        return given


class _StreamOptions(_Object):
    IGNORED = ("include_obfuscation",)
    NEUTRAL: ClassVar = {"continuous_usage_stats": (False,)}

    include_usage: bool = False


_Count = Annotated[int, Field(ge=0)]
_Logprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_Stop = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=32),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class Body(_Object):
    """What the two endpoints share."""

    IGNORED = (
        "max_gen_toks",  # lm-evaluation-harness sends it only beside the max_tokens that overrules it
        "metadata",
        "parallel_tool_calls",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    )
    NEUTRAL: ClassVar = {
        "best_of": (1,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "logit_bias": ({},),
        "modalities": (["text"],),
        "num_beams": (1,),
        "response_format": ({"type": "text"},),
        "suffix": ("",),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
    }
    PROMPT: ClassVar[str]  # the field that holds it
    DEFAULT_TOKENS: ClassVar[int | None]

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    max_new_tokens: _Count | None = None  # some of lm-evaluation-harness's tasks
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: _Stop = []
    ignore_eos: bool = False

    @classmethod
    def parse(cls, data: bytearray) -> Self:
        try:
            return cls.model_validate_json(data.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:]
            message = first["msg"].removeprefix("Value error, ")
            raise APIError(400, f"{param or 'The body'}: {message}.", param or None) from None

    def sampling(self, defaults: Sampling) -> Sampling:
        given = {name: value for name in (*_SETTINGS, "seed", "stop") if (value := getattr(self, name)) is not None}
        try:
            return _replace(defaults, given | self._reports() | {"eos_id": () if self.ignore_eos else None})
        except ValueError as error:
            raise bad_request(error, next((name for name in given if f": {name} " in str(error)), None)) from None

    def new_tokens(self, defaults: Sampling, prompt_length: int, max_length: int) -> int:
        """A limit that the request sets must fit. A default is cut to what fits."""
        room = max_length - prompt_length
        limits = (self.max_tokens, self.max_completion_tokens, self.max_new_tokens)
        asked = min((limit for limit in limits if limit is not None), default=None)
        if room < (needed := 1 if asked is None else asked):
            message = (
                f"The prompt's {prompt_length} tokens and {needed} more for the answer exceed max_length, "
                f"which is {max_length}. Shorten the prompt{', or lower max_tokens' if room > 0 else ''}."
            )
            raise APIError(400, message, self.PROMPT, "context_length_exceeded")
        return min(room, defaults.max_new_tokens or self.DEFAULT_TOKENS or room) if asked is None else asked

    def _reports(self) -> dict[str, Any]:
        """The fields of `Sampling` that ask for log-probabilities."""
        raise NotImplementedError


def _prompts(value: Any) -> list[str] | list[list[int]]:
    def is_tokens(item: Any) -> bool:
        return isinstance(item, list) and set(map(type, item)) == {int}

    if isinstance(value, str) or is_tokens(value):
        return [value]
    if isinstance(value, list) and (set(map(type, value)) == {str} or (value and all(map(is_tokens, value)))):
        return value
    raise ValueError("Input should be a string, a list of token ids, or a list of either, and no list may be empty")


class CompletionBody(Body):
    PROMPT = "prompt"
    DEFAULT_TOKENS = 16

    prompt: Annotated[list[str] | list[list[int]], PlainValidator(_prompts)]
    echo: bool = False
    logprobs: _Logprobs | None = None

    def _reports(self) -> dict[str, Any]:
        return {"logprobs": self.logprobs, "prompt_logprobs": self.echo and self.logprobs is not None}


def _text(content: Any) -> str:
    def is_text(part: Any) -> bool:
        return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)

    if isinstance(content, list) and all(map(is_text, content)):
        return "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError('Input should be a string, or a list of parts of the type "text"')
    return content


class _Message(_Object):
    IGNORED = ("annotations",)
    NEUTRAL: ClassVar = {"tool_calls": ([],)}

    # Some templates build a special token from the role, so it may not be any string.
    role: Annotated[
        Literal["system", "user", "assistant"], BeforeValidator(lambda role: "system" if role == "developer" else role)
    ]
    content: Annotated[str, PlainValidator(_text)]
    name: str | None = None
    reasoning_content: str | None = None


class ChatBody(Body):
    PROMPT = "messages"
    DEFAULT_TOKENS = None

    messages: Annotated[list[_Message], Field(min_length=1, max_length=10_000, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: _Logprobs = 0
    chat_template_kwargs: dict[str, Any] = {}

    def _reports(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise APIError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        return {"logprobs": self.top_logprobs if self.logprobs else None}
