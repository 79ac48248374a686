"""The signature and checks of `generate`, which runs on the serving engine unless it searches beams."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ssm._core.checks import Arguments
from jax_ssm._ops.sample.settings import NOT_FINITE
from jax_ssm.models import _beams, _limits
from jax_ssm.models._layer import uses_pages
from jax_ssm.models._model import CausalLM

if TYPE_CHECKING:
    from jax_ssm.serving import Engine

_PROMPTS = "a list of lists of token ids, as in [[5, 6]]"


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
    from jax_ssm.serving._sampling import Sampling, check_fields  # which is built on this package

    check = Arguments("generate")
    check_model(check, model)
    if not np.iterable(prompts):
        check.fail(f"prompts is {prompts!r:.40}. Pass {_PROMPTS}.", TypeError)
    rows = [check_prompt(check, f"prompts[{i}]", each, model.vocabulary, _PROMPTS) for i, each in enumerate(prompts)]
    count = check.integer("max_new_tokens", max_new_tokens)
    width = check.integer("num_beams", num_beams, minimum=1)
    settings = check_fields(check, temperature=temperature, top_k=top_k, top_p=top_p)
    seed = _seed_of(check, key, temperature) if temperature > 0 else None
    if temperature > 0 and width > 1:
        check.fail(f"num_beams is {width} and temperature {temperature}, but beam search does not sample. Drop one.")
    given = np.ravel(np.asarray(model.source.end_tokens(check) if eos_id is None else eos_id)).tolist()
    ends = {check.integer("eos_id", end) for end in given}

    if not (rows and count):
        return [[] for _ in rows]
    _limits.check_search(count, width, model.vocabulary, can_end=bool(ends))
    if width > 1:
        answers = _beams.search(model, rows, count, width, ends)
        failed = [NOT_FINITE in answer for answer in answers]
    else:
        _limits.check_answers(0 if ends else len(rows) * count)
        sampling = Sampling(max_new_tokens=min(count, _limits.MOST_TOKENS), eos_id=tuple(ends), seed=seed, **settings)
        outputs = engine_for(model, rows, count).generate(rows, sampling)
        answers, failed = [each.tokens for each in outputs], [each.finish_reason == "error" for each in outputs]
    if any(failed):
        fail_not_finite(model, f"prompts[{failed.index(True)}]")
    return answers


def engine_for(model: CausalLM, prompts: Sequence[Sized], max_new_tokens: int, *, tokenizer: Any = None) -> "Engine":
    """An engine with just the room and the programs for these prompts. Its requests can have no penalties."""
    from jax_ssm.serving._engine import EngineForPrompts

    lengths = [len(prompt) for prompt in prompts]
    if uses_pages(model.layers):
        _limits.check_capacity(max(lengths) + max_new_tokens)
    return EngineForPrompts(Arguments("generate"), model, lengths, max_new_tokens, tokenizer)


def fail_not_finite(model: CausalLM, prompt: str) -> NoReturn:
    advice = "Check its weights for NaN and infinity."
    if model.dtype == jnp.float16:
        advice = "It computes in float16, which overflows past 65,504. Load it in bfloat16 or float32."
    Arguments("generate").fail(f"the model gave a NaN or infinite logit for {prompt}. {advice}", FloatingPointError)


def check_model(check: Arguments, model: Any) -> None:
    if not isinstance(model, CausalLM):
        check.fail(f"model is a {type(model).__name__}. Pass the CausalLM from load.", TypeError)


def check_prompt(check: Arguments, name: str, prompt: Any, vocabulary: int, wanted: str) -> np.ndarray:
    """Reads `prompt` once, and gives it as an int32 array of tokens that the model has."""
    prompt = list(prompt) if isinstance(prompt, Iterator) else prompt
    try:
        tokens = np.asarray(prompt)
    except ValueError:  # it is ragged
        tokens = np.asarray(None)
    if tokens.size == 0:
        check.fail(f"{name} is empty. Give it at least one token, such as the one that starts a text.")
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        check.fail(f"{name} is {prompt!r:.40}. Pass {wanted}.", TypeError)
    for token in tokens[(tokens < 0) | (tokens >= vocabulary)]:
        check.fail(f"{name} has token {token}, outside the model's {vocabulary}. Use the model's own tokenizer.")
    return tokens.astype(np.int32)


def _seed_of(check: Arguments, key: Any, temperature: float) -> int:
    if not isinstance(key, jax.Array):
        check.fail(f"temperature is {temperature}, but key is {key!r}. Pass key=jax.random.key(seed) to sample.")
    if key.ndim != (0 if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else 1):
        check.fail(f"key is {jax.typeof(key)}. Pass one key for all the prompts, such as jax.random.key(seed).")
    high, low = jax.random.bits(key, (2,), jnp.uint32).tolist()
    return high << 32 | low
