"""What a request gives back."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jax_ssm._ops.sample.settings import NOT_FINITE
from jax_ssm.serving._request import Request
from jax_ssm.serving._sampling import Sampling

if TYPE_CHECKING:
    from jax_ssm.serving._text import TextStream


@dataclass(frozen=True, slots=True)
class Output:
    """A request's answer: all of it from `Engine.generate`, and what is new from `Engine.step`.

    A list of log-probabilities is None unless `Sampling` asks for it. The prompt's come whole, in the first output.

    Attributes:
      id: What `submit` returned.
      tokens: With the end token, if it came.
      text: Without special tokens, and up to any stop string. It is empty without a tokenizer.
      logprobs: One for each of `tokens`.
      top_logprobs: For each of `tokens`, the ids of the likeliest tokens with their log-probabilities.
      prompt_logprobs: One for each token of the prompt. The first is None.
      prompt_top_logprobs: The likeliest tokens at each place of the prompt. The first is None.
      cached_tokens: How many tokens of the prompt came from the prefix cache.
      finish_reason: None while the request runs, and then "stop", "length", "cancelled" or "error". An error is a logit
        that was NaN or infinite.
    """

    id: int
    tokens: list[int]
    text: str
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    prompt_logprobs: list[float | None] | None
    prompt_top_logprobs: list[dict[int, float] | None] | None
    cached_tokens: int
    finish_reason: str | None


class Answer:
    """Turns the device's reports on one request into its outputs, and decides when it ends."""

    def __init__(
        self, request: Request, sampling: Sampling, ends: Collection[int], stream: "TextStream | None"
    ) -> None:
        self.request, self._sampling, self._ends, self._stream = request, sampling, ends, stream
        self.finish_reason: str | None = None
        self._told = request.prompt_length  # the tokens that are in no further output
        self._text = ""
        self._scores: tuple[list[Any], list[Any]] = [], []
        self._prompt_scores: tuple[list[Any], list[Any]] | None = ([None], [None]) if sampling.prompt_logprobs else None

    def unscored(self, start: int, end: int) -> range:
        """Of these positions, those whose successor in the prompt has no log-probability yet."""
        assert self._prompt_scores is not None
        return range(max(start, len(self._prompt_scores[0]) - 1), min(end, self.request.prompt_length - 1))

    def add_prompt_scores(self, report: np.ndarray) -> None:
        assert self._prompt_scores is not None
        if (report[:, 0] == NOT_FINITE).any():
            self.finish_reason = "error"
            return
        _add_scores(self._prompt_scores, report)
        self.request.scoring = len(self._prompt_scores[0]) < self.request.prompt_length

    def add_tokens(self, tokens: list[int], report: np.ndarray) -> int:
        """Takes the picked tokens until the answer ends, and returns how many that was. `report` has a row for each."""
        request, stream, before = self.request, self._stream, len(self.request.tokens)
        for token in tokens:
            if token == NOT_FINITE:
                self.finish_reason = "error"
                break
            request.tokens.append(token)
            if stream:
                self._text += stream.add(token)
            if token in self._ends or (stream and stream.stopped):
                self.finish_reason = "stop"
                break
            if len(request.tokens) == request.limit:
                self.finish_reason = "length"
        count = len(request.tokens) - before
        if self._sampling.logprobs is not None:
            _add_scores(self._scores, report[:count])
        return count

    def output(self) -> Output:
        """What has been added since the last call."""
        request, listed = self.request, self._sampling.logprobs is not None
        if self.finish_reason and self._stream:
            self._text += self._stream.finish()
            if self._stream.stopped and self.finish_reason == "length":
                self.finish_reason = "stop"
        prompt, prompt_top = (None, None) if request.scoring or not self._prompt_scores else self._prompt_scores
        output = Output(
            request.id,
            request.tokens[self._told :].tolist(),
            self._text,
            self._scores[0] if listed else None,
            self._scores[1] if listed else None,
            prompt,
            prompt_top if listed else None,
            request.cached_tokens or 0,
            self.finish_reason,
        )
        self._told, self._text, self._scores, self._prompt_scores = len(request.tokens), "", ([], []), None
        return output


def _add_scores(scores: tuple[list[Any], list[Any]], report: np.ndarray) -> None:
    ids, bits = np.split(report, 2, axis=1)
    for (_, *likeliest), (own, *theirs) in zip(ids.tolist(), bits.view(np.float32).tolist(), strict=True):
        scores[0].append(own)
        scores[1].append({token: value for token, value in zip(likeliest, theirs, strict=True) if token >= 0})
