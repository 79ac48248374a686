"""The signature and checks of `generate`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ssm._core.checks import Arguments
from jax_ssm.models import _beams, _sampling
from jax_ssm.models._model import CausalLM


def generate(
    model: CausalLM,
    prompts: Sequence[Sequence[int]],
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
      prompts: Lists of tokens, of any lengths but 0.
      max_new_tokens: The most that any prompt gets.
      temperature: 0 takes the likeliest token. Above 0 it divides the logits, and tokens are sampled.
      top_k: Then samples only among this many of the likeliest tokens.
      top_p: Then only among the fewest of those that hold this share of the probability.
      num_beams: Above 1, searches that many beams, and ranks them by mean log-probability a token.
      eos_id: The token or tokens that end a text. None means the checkpoint's, and `()` none.
      key: A random key, which sampling needs.

    Returns:
      Each prompt's new tokens, with the end token if it came.
    """
    results: list[list[int]] = [[] for _ in prompts]
    for row, token in new_tokens(model, prompts, max_new_tokens, temperature, top_k, top_p, num_beams, eos_id, key):
        results[row].append(token)
    return results


def new_tokens(
    model: CausalLM,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    num_beams: int,
    eos_id: int | Sequence[int] | None,
    key: Array | None,
) -> Iterator[tuple[int, int]]:
    """`generate`, as each prompt's index with its next token, as soon as that is known."""
    check = Arguments("generate")
    if not isinstance(model, CausalLM):
        check.fail(f"model is a {type(model).__name__}. Pass the CausalLM from load.", TypeError)
    rows = [_check_prompt(check, i, prompt, model.vocabulary) for i, prompt in enumerate(prompts)]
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
    if width > 1:
        for row, tokens in enumerate(_beams.search(model, rows, count, width, ends)):
            yield from ((row, token) for token in tokens)
        return
    going = list(range(len(rows)))
    for tokens in _sampling.stream(model, rows, count, sampler, top_k):
        yield from ((row, tokens[row]) for row in going)
        going = [row for row in going if tokens[row] not in ends]
        if not going:
            return


def _check_prompt(check: Arguments, i: int, prompt: Any, vocabulary: int) -> np.ndarray:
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
    # The sampler is donated, so it gets a key of its own.
    return _sampling.Sampler(
        jax.random.fold_in(key, 0), jnp.float32(temperature), None if top_p in (None, 1) else jnp.float32(top_p)
    )
