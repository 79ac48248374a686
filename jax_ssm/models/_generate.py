"""The signature and checks of `generate`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ssm._core.checks import Arguments
from jax_ssm.models import _beams, _limits, _sampling
from jax_ssm.models._decoding import NOT_FINITE
from jax_ssm.models._model import CausalLM

# A float32 holds these and their reciprocals. Beyond them, a temperature changes no probability any further.
_COLDEST, _HOTTEST = 1e-36, 1e36


def generate(
    model: CausalLM,
    prompts: Iterable[Iterable[int]],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    num_beams: int = 1,
    eos_id: int | Sequence[int] | None = None,
    key: Array | None = None,
) -> list[list[int]]:
    """Continues each prompt. It compiles its own steps, so call it outside `jit`.

    Args:
      model: If it is sharded, call this under its mesh.
      prompts: Lists or iterators of tokens, of any lengths but 0.
      max_new_tokens: The most that any prompt gets.
      temperature: 0 takes the likeliest token. Above 0 it divides the logits, and tokens are sampled.
      top_k: Then samples only among this many of the likeliest tokens. A tie goes to the lower id.
      top_p: Then only among the fewest of those that hold this share of the probability.
      num_beams: Above 1, searches that many beams, and ranks them by mean log-probability a token.
      eos_id: The token or tokens that end a text. None means the checkpoint's, and `()` none.
      key: A random key, which sampling needs.

    Returns:
      Each prompt's new tokens, with the end token if it came.

    Raises:
      FloatingPointError: If the model gives a NaN or infinite logit for a prompt whose answer has not ended.
    """
    rows = check_prompts(model, prompts)
    results: list[list[int]] = [[] for _ in rows]
    for row, token in new_tokens(model, rows, max_new_tokens, temperature, top_k, top_p, num_beams, eos_id, key):
        results[row].append(token)
    return results


def check_prompts(model: CausalLM, prompts: Iterable[Iterable[int]]) -> list[np.ndarray]:
    """Reads `prompts` once, and gives each as an array of tokens that `model` has."""
    check = Arguments("generate")
    if not isinstance(model, CausalLM):
        check.fail(f"model is a {type(model).__name__}. Pass the CausalLM from load.", TypeError)
    if not np.iterable(prompts):
        check.fail(f"prompts is {prompts!r:.40}. Pass a list of lists of token ids, as in [[5, 6]].", TypeError)
    return [_check_prompt(check, i, prompt, model.vocabulary) for i, prompt in enumerate(prompts)]


def new_tokens(
    model: CausalLM,
    rows: Sequence[np.ndarray],
    max_new_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    num_beams: int,
    eos_id: int | Sequence[int] | None,
    key: Array | None,
) -> Iterator[tuple[int, int]]:
    """`generate` on the rows from `check_prompts`, as each row's index with its next token, once that is known."""
    check = Arguments("generate")
    count = check.integer("max_new_tokens", max_new_tokens)
    width = check.integer("num_beams", num_beams, minimum=1)
    top_k = None if top_k is None else check.integer("top_k", top_k, minimum=1)
    sampler = _check_sampler(check, temperature, top_p, key)
    if sampler is not None and width > 1:
        check.fail(f"num_beams is {width} and temperature {temperature}, but beam search does not sample. Drop one.")
    given = np.ravel(np.asarray(model.source.end_tokens(check) if eos_id is None else eos_id)).tolist()
    ends = {check.integer("eos_id", end) for end in given}

    if not (rows and count):
        return
    _limits.check_search(count, width, model.vocabulary, can_end=bool(ends))
    if width > 1:
        for row, tokens in enumerate(_beams.search(model, rows, count, width, ends)):
            yield from ((row, _check_token(check, model, row, token)) for token in tokens)
        return
    going = list(range(len(rows)))
    for tokens in _sampling.stream(model, rows, count, sampler, top_k):
        yield from ((row, _check_token(check, model, row, tokens[row])) for row in going)
        going = [row for row in going if tokens[row] not in ends]
        if not going:
            return


def _check_token(check: Arguments, model: CausalLM, row: int, token: int) -> int:
    if token == NOT_FINITE:
        advice = "Check its weights for NaN and infinity."
        if model.dtype == jnp.float16:
            advice = "It computes in float16, which overflows past 65,504. Load it in bfloat16 or float32."
        check.fail(f"the model gave a NaN or infinite logit for prompts[{row}]. {advice}", FloatingPointError)
    return token


def _check_prompt(check: Arguments, i: int, prompt: Any, vocabulary: int) -> np.ndarray:
    prompt = list(prompt) if isinstance(prompt, Iterator) else prompt
    tokens = np.asarray(prompt)
    if tokens.size == 0:
        check.fail(f"prompts[{i}] is empty. Give it at least one token, such as the one that starts a text.")
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        check.fail(f"prompts[{i}] is {prompt!r:.40}. Pass a list of lists of token ids, as in [[5, 6]].", TypeError)
    for token in tokens[(tokens < 0) | (tokens >= vocabulary)]:
        check.fail(f"prompts[{i}] has token {token}, outside the model's {vocabulary}. Use the model's own tokenizer.")
    return tokens.astype(np.int32)


def _check_sampler(check: Arguments, temperature: float, top_p: float | None, key: Any) -> _sampling.Sampler | None:
    if not 0 <= check.real("temperature", temperature) < math.inf:
        check.fail(f"temperature is {temperature}, but must be finite and at least 0.")
    if top_p is not None and not 0 < check.real("top_p", top_p) <= 1:
        check.fail(f"top_p is {top_p}, but must be above 0 and at most 1.")
    if temperature == 0:
        return None
    if not isinstance(key, jax.Array):
        check.fail(f"temperature is {temperature}, but key is {key!r}. Pass key=jax.random.key(seed) to sample.")
    return _sampling.Sampler(
        jax.random.fold_in(key, 0),  # the sampler is donated, so it gets a key of its own
        jnp.float32(min(max(float(temperature), _COLDEST), _HOTTEST)),
        None if top_p is None or top_p == 1 else jnp.float32(float(top_p)),
    )
