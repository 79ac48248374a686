"""A request's settings: `Sampling`, its checks, and the form in which the device reads it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_ssm._core.checks import Arguments
from jax_ssm._ops.sample.settings import MAX_LOGPROBS, pack

# A float32 holds these and their reciprocals. A factor beyond them changes no probability any further.
_SMALLEST, _LARGEST = 1e-36, 1e36


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a request picks its tokens, when it ends, and what it reports.

    The steps come in this order: the repetition penalty, the other two penalties, temperature, top-k, top-p and min-p.
    A tie goes to the lower token id.

    Attributes:
      max_new_tokens: The most tokens in the answer. 0 only scores the prompt, and None means up to `max_length`.
      temperature: 0 takes the likeliest token. Above 0 it divides the logits, and tokens are sampled.
      top_k: Samples only among this many of the likeliest tokens.
      top_p: Then only among the fewest of those that hold this share of their probability.
      min_p: Then only among those that have at least this share of the likeliest token's probability.
      repetition_penalty: For each token in the prompt or the answer, divides a positive logit and multiplies a negative
        one, as `transformers` does.
      presence_penalty: Is subtracted from the logit of each token in the answer. From -2 to 2.
      frequency_penalty: Is subtracted once for each time that the token is in the answer. From -2 to 2.
      seed: Fixes the random numbers, whatever else is in the batch. Without it each request gets a fresh seed.
      eos_id: The token or tokens that end the answer. None means the checkpoint's and the tokenizer's, and `()` none.
      stop: The string or strings before which the text ends. They need a tokenizer.
      logprobs: Reports each new token's log-probability, and those of this many of the likeliest tokens, up to 20. They
        are the model's own, before penalties and temperature.
      prompt_logprobs: Reports the log-probability of each token of the prompt too.

    Examples:
      >>> from jax_ssm.serving import Sampling
      >>> Sampling(max_new_tokens=100, temperature=0.7, top_p=0.9, stop="User:").stop
      ('User:',)
    """

    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    eos_id: int | Sequence[int] | None = None
    stop: str | Sequence[str] = ()
    logprobs: int | None = None
    prompt_logprobs: bool = False

    def __post_init__(self) -> None:
        """Checks the fields, and stores them as Python's numbers and tuples."""
        for name, value in check_fields(Arguments("Sampling"), **vars(self)).items():
            object.__setattr__(self, name, value)


_INTEGERS = {
    "max_new_tokens": (0, math.inf),
    "top_k": (1, math.inf),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
}
_REALS = {
    "temperature": (lambda x: 0 <= x < math.inf, "finite and at least 0"),
    "top_p": (lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (lambda x: 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda x: 0 < x < math.inf, "finite and above 0. Use 1 for no penalty"),
    "presence_penalty": (lambda x: -2 <= x <= 2, "from -2 to 2"),
    "frequency_penalty": (lambda x: -2 <= x <= 2, "from -2 to 2"),
}


def check_fields(check: Arguments, **fields: Any) -> dict[str, Any]:
    """Any of the fields of `Sampling`, as Python's numbers and tuples."""
    return {name: _check_field(check, name, value) for name, value in fields.items()}


def has_penalty(sampling: Sampling) -> bool:
    """Whether the request needs its row of `counts`."""
    return (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty) != (1, 0, 0)


def device_settings(sampling: Sampling, index: int = 0) -> np.ndarray:
    """A request's row of the `settings` of `sample` and `score`, seeded with `(seed, index)`.

    Without a seed each call draws a fresh one, so call it once for a request.
    """
    seed = None if sampling.seed is None else sampling.seed % 2**64
    key = np.random.SeedSequence(seed, spawn_key=(index,)).generate_state(2) if sampling.temperature else (0, 0)
    return pack(
        temperature=_factor(sampling.temperature, off=0),
        top_k=min(sampling.top_k or 0, 2**31 - 1),
        top_p=_factor(sampling.top_p or 1, off=1),
        min_p=sampling.min_p or 0,
        repetition_penalty=_factor(sampling.repetition_penalty, off=1),
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        logprobs=sampling.prompt_logprobs if sampling.logprobs is None else 1 + sampling.logprobs,
        key_high=key[0],
        key_low=key[1],
    )


def _factor(value: float, *, off: float) -> float:
    return 0 if value == off else min(max(value, _SMALLEST), _LARGEST)


def _check_field(check: Arguments, name: str, value: Any) -> Any:
    if value is None and name in (*_INTEGERS, "top_p", "min_p", "eos_id"):
        return None
    if name in _INTEGERS:
        return _check_integer(check, name, value, *_INTEGERS[name])
    if name in _REALS:
        allows, wanted = _REALS[name]
        if not allows(number := _check_real(check, name, value)):
            check.fail(f"{name} is {number}, but must be {wanted}.")
        return number
    if name == "eos_id":
        ends = value.tolist() if hasattr(value, "tolist") else value
        ends = ends if isinstance(ends, Iterable) and not isinstance(ends, str | bytes) else [ends]
        return tuple(_check_integer(check, name, end, 0, math.inf) for end in ends)
    return _check_stop(check, value) if name == "stop" else check.flag(name, value)


def _check_integer(check: Arguments, name: str, value: Any, low: int, high: float) -> int:
    if isinstance(value, bool):
        check.fail(f"{name} is {value}, but must be an integer.", TypeError)
    if (number := check.integer(name, value, minimum=low)) > high:
        check.fail(f"{name} is {number}, but must be at most {high}.")
    return number


def _check_real(check: Arguments, name: str, value: Any) -> float:
    try:
        return check.real(name, value)
    except OverflowError:  # an integer too large for a float
        return math.inf if value > 0 else -math.inf


def _check_stop(check: Arguments, stop: Any) -> tuple[str, ...]:
    strings = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(string, str) for string in strings):
        check.fail(f"stop is {stop!r:.40}. Pass a string or a list of strings. For tokens, use eos_id.", TypeError)
    if "" in strings:
        check.fail("stop has an empty string, which would end every text before it starts. Leave it out.")
    return strings
