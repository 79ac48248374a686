"""The signatures and checks of `Engine`."""

import functools
import itertools
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jax_ssm._core.checks import Arguments
from jax_ssm.models._generate import check_model, check_prompt
from jax_ssm.models._model import CausalLM
from jax_ssm.nn._mesh import check_under_mesh
from jax_ssm.serving import _sizing
from jax_ssm.serving._loop import Loop
from jax_ssm.serving._output import Answer, Output
from jax_ssm.serving._request import Request
from jax_ssm.serving._runner import Runner
from jax_ssm.serving._sampling import Sampling, device_settings, has_penalty
from jax_ssm.serving._sizes import Sizes
from jax_ssm.serving._weights import Weights, without_adapters

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Prompt = Iterable[int] | str | Sequence[Mapping[str, Any]]


class Stats(NamedTuple):
    """An engine's load.

    Attributes:
      running: The requests that hold room in the pool.
      waiting: Those that wait for it.
      cache_usage: The share of the pages that running requests hold, or of the slots if the model has no attention.
      preemptions: How often a running request has had to give its room up.
    """

    running: int
    waiting: int
    cache_usage: float
    preemptions: int


class Engine:
    """Serves one model to many requests, which join and leave the batch at any step. Use it from one thread at a time.

    The sizes default to what suits the model and the device's free memory, and may take nearly all of that.

    Args:
      model: If it is sharded, make the engine under its mesh. The engine shares its weights until `set_weights`, and
        folds any adapters into copies.
      tokenizer: One of `transformers`. With it, prompts may be strings or chats, and outputs have text.
      max_requests: How many run at once, at most `step_tokens`. The others wait.
      max_length: The most tokens in a prompt with its answer, at most `cache_tokens`.
      cache_tokens: How many tokens' keys and values the pool holds. A model without attention ignores it.
      step_tokens: The most tokens that one step reads. Fewer shorten the pauses that prompts cause in running answers.
      prefix_cache: Whether a request reuses what was computed for an earlier one that started with the same tokens.

    Attributes:
      max_requests: Its value after the defaults and limits.
      max_length: The same.
    """

    def __init__(
        self,
        model: CausalLM,
        *,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        max_requests: int | None = None,
        max_length: int | None = None,
        cache_tokens: int | None = None,
        step_tokens: int | None = None,
        prefix_cache: bool = True,
    ) -> None:
        check = Arguments("Engine")
        check_model(check, model)
        check_under_mesh(check, model.settings.mesh_axes)
        if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
            check.fail(f"tokenizer is a {type(tokenizer).__name__}. Pass a tokenizer of transformers.", TypeError)
        weights = Weights(check, without_adapters(model))
        sizes = _sizing.for_serving(
            check,
            model,
            weights,
            max_requests=max_requests,
            max_length=max_length,
            cache_tokens=cache_tokens,
            step_tokens=step_tokens,
            prefix_cache=check.flag("prefix_cache", prefix_cache),
        )
        self._assemble(model, weights, sizes, tokenizer)

    def _assemble(self, model: CausalLM, weights: Weights, sizes: Sizes, tokenizer: Any) -> None:
        self.max_requests, self.max_length = sizes.seats, sizes.max_length
        self._weights, self._source, self._vocabulary = weights, model.source, model.vocabulary
        self._tokenizer = tokenizer
        self._encoder = self._decoder = None
        if tokenizer is not None:
            from jax_ssm.serving._text import Decoder, Encoder  # they need `tokenizers`, and tokens alone do not

            self._encoder, self._decoder = Encoder(tokenizer), Decoder(tokenizer)
        self._loop, self._ids = Loop(Runner(weights, sizes), model.vocabulary), itertools.count()

    @property
    def busy(self) -> bool:
        """Whether `step` has yet to give some request its last output."""
        return bool(self._loop.answers)

    def generate(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Output]:
        """Runs these prompts to their ends. Requests from `submit` go on meanwhile, and their outputs wait for `step`.

        Args:
          prompts: Each as for `submit`.
          sampling: One for all the prompts, which seeds the i-th with `(seed, i)`, or one for each.
          chat_template_kwargs: As for `submit`.

        Returns:
          The whole output of each prompt, in order.
        """
        check = Arguments("Engine.generate")
        if isinstance(prompts, str | Mapping) or not np.iterable(prompts):
            check.fail(f"prompts is {prompts!r:.40}. Pass a list of prompts.", TypeError)
        listed = list(prompts)
        if not isinstance(sampling, Sequence):
            settings = [(sampling, i) for i in range(len(listed))]
        elif len(settings := [(each, 0) for each in sampling]) != len(listed):
            check.fail(f"there are {len(listed)} prompts and {len(settings)} Samplings. Pass one, or one a prompt.")
        answers = [
            self._check_request(check, f"prompts[{i}]", prompt, *settings[i], chat_template_kwargs)
            for i, prompt in enumerate(listed)
        ]
        self._check_weights(check)

        ids = {answer.request.id for answer in answers}
        try:
            for answer in answers:
                self._loop.add(answer)
            for answer in answers:
                while not answer.finish_reason:
                    self._loop.advance()
        finally:  # an interrupted call leaves no request behind
            for id in ids:
                self.cancel(id)
            outputs = self._loop.take_outputs(ids)
        return sorted(outputs, key=lambda output: output.id)

    def submit(
        self,
        prompt: Prompt,
        sampling: Sampling,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        index: int = 0,
    ) -> int:
        """Queues a request for `step`, and returns its id.

        Args:
          prompt: A list of tokens. With a tokenizer, it may also be a string or a list of chat messages.
          sampling: The request's settings.
          chat_template_kwargs: Further variables for the chat template.
          index: The request is seeded with `(sampling.seed, index)`.

        Raises:
          ValueError: If the prompt and `max_new_tokens` together exceed `max_length`.
        """
        check = Arguments("Engine.submit")
        index = check.integer("index", index)
        answer = self._check_request(check, "prompt", prompt, sampling, index, chat_template_kwargs)
        self._check_weights(check)
        self._loop.add(answer)
        return answer.request.id

    def step(self) -> list[Output]:
        """Gives an output for each request that has moved, with only what is new.

        It starts the next step on the device before it waits for the last. So the list may be empty while `busy`.
        """
        self._loop.advance()
        return self._loop.take_outputs()

    def cancel(self, id: int) -> None:
        """Ends a request, to which the next `step` gives a last output. It ignores one that has ended."""
        if answer := self._loop.answers.get(id):
            self._loop.end(answer, "cancelled")

    def warm_up(self) -> None:
        """Allocates the pools and compiles every program, in parallel. Without it, each compiles at its first use."""
        self._check_idle(check := Arguments("Engine.warm_up"))
        self._check_weights(check)
        self._loop.forget()
        with self._weights.under_mesh():
            self._loop.runner.warm_up()

    def set_weights(self, model: CausalLM) -> None:
        """Copies the weights of a model of the same architecture, and empties the prefix cache. No step compiles again.

        The copies get the engine's dtypes and shardings, with any adapters folded in. `model` stays as it is, and a
        training step may then donate it.
        """
        self._check_idle(check := Arguments("Engine.set_weights"))
        check_model(check, model)
        self._loop.forget()
        self._weights.replace(check, model)

    def release(self) -> None:
        """Frees the pools, and with them the prefix cache, until the next request."""
        self._check_idle(Arguments("Engine.release"))
        self._loop.release()

    def stats(self) -> Stats:
        """The counts of `running` and `waiting` requests and of `preemptions`, and `cache_usage` from 0 to 1."""
        scheduler = self._loop.scheduler
        pool = scheduler.memory.pages if scheduler.sizes.pages else scheduler.memory.slots
        usage = 1 - pool.available / pool.size if pool.size else 0.0
        return Stats(len(scheduler.running), len(scheduler.waiting), usage, scheduler.preemptions)

    def _check_idle(self, check: Arguments) -> None:
        if self.busy:
            check.fail("the engine is busy. Call step until it is not, after cancel if you cannot wait.", RuntimeError)

    def _check_weights(self, check: Arguments) -> None:
        if not self.busy:
            self._weights.check_present(check)

    def _check_request(
        self, check: Arguments, name: str, prompt: Any, sampling: Any, index: int, template: Mapping[str, Any] | None
    ) -> Answer:
        if not isinstance(sampling, Sampling):
            check.fail(f"sampling is a {type(sampling).__name__}. Pass a Sampling.", TypeError)
        if sampling.stop and self._decoder is None:
            check.fail("stop lists strings, but the engine has no tokenizer. Pass one to Engine, or use eos_id.")
        tokens = self._tokenize(check, name, prompt, template)
        length, count = len(tokens), sampling.max_new_tokens
        if length + (1 if count is None else count) > self.max_length:
            wanted = "needs room for an answer" if count is None else f"max_new_tokens is {count}"
            check.fail(
                f"{name} has {length} tokens and {wanted}, but max_length is {self.max_length}. Shorten the request."
            )
        request = Request(
            next(self._ids),
            array("i", tokens.tobytes()),
            length,
            self.max_length if count is None else length + count,
            device_settings(sampling, index),
            penalized=has_penalty(sampling),
            scoring=sampling.prompt_logprobs and length > 1,
        )
        ends: Any = self._default_ends if sampling.eos_id is None else sampling.eos_id
        stream = None if self._decoder is None else self._decoder.stream(request.tokens, sampling.stop)
        return Answer(request, sampling, frozenset(ends), stream)

    def _tokenize(self, check: Arguments, name: str, prompt: Any, template: Mapping[str, Any] | None) -> np.ndarray:
        is_chat = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
        if is_chat or isinstance(prompt, str):
            if self._encoder is None:
                check.fail(f"{name} is text, but the engine has no tokenizer. Pass one to Engine, or pass tokens.")
            prompt = self._encoder.encode(check, prompt, template, self.max_length)
        return check_prompt(check, name, prompt, self._vocabulary, "a list of token ids, as in [5, 6]")

    @functools.cached_property
    def _default_ends(self) -> frozenset[int]:
        """A chat model's config often has the base model's end token, and its tokenizer the one that ends a turn."""
        own = getattr(self._tokenizer, "eos_token_id", None)
        return frozenset([*self._source.end_tokens(Arguments("Engine")), *([] if own is None else [own])])


class EngineForPrompts(Engine):
    """The engine of `models.generate`, sized for its prompts. It runs the model as it is, with any adapters."""

    def __init__(
        self, check: Arguments, model: CausalLM, lengths: Sequence[int], count: int, tokenizer: Any = None
    ) -> None:
        check_under_mesh(check, model.settings.mesh_axes)
        weights = Weights(check, model)
        self._assemble(model, weights, _sizing.for_prompts(check, model, weights, lengths, count), tokenizer)
