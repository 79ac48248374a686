"""The signatures and checks of `sample` and `score`, and the counts that the penalties read."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jax_ssm._core.call import Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.primitive import Operands, run
from jax_ssm._ops.sample import cuda, xla
from jax_ssm._ops.sample.settings import MAX_LOGPROBS, WORDS

SAMPLE = Op("sample", xla.sample, cuda.sample)


class Sampled(NamedTuple):
    """A token for each row, with the log-probabilities that its settings ask for. They are the model's own.

    Attributes:
      tokens: `NOT_FINITE` if the row has a logit that is NaN or infinite. Such a row reports nothing else.
      logprobs: The token's, or 0 if it was not asked for.
      top_tokens: The likeliest tokens, from the first, and then -1.
      top_logprobs: Theirs, and then 0. A token has the very same number here as in `logprobs`.
    """

    tokens: Int[Array, " b"]
    logprobs: Float[Array, " b"]
    top_tokens: Int[Array, "b k"]
    top_logprobs: Float[Array, "b k"]


def sample(
    logits: Float[ArrayLike, "b v"],
    settings: Int[ArrayLike, "b f"],
    positions: Int[ArrayLike, " b"],
    counts: Int[Array, "m v"] | None = None,
    slots: Int[ArrayLike, " b"] | None = None,
    *,
    implementation: Implementation = None,
) -> tuple[Sampled, Array | None]:
    """Picks each row's next token. A row's results depend on no other row.

    Args:
      logits: Under a mesh they may be sharded in any way. Every device gets them whole, and gives the same results.
      settings: A row from `settings.pack` for each request. A row of zeros is greedy.
      positions: Where each token will stand in its text. With the key in `settings`, it decides the random numbers.
      counts: A pool with a row from `count_tokens` for each request that has a penalty. Donate it. Without it, the
        penalties are ignored.
      slots: Each request's row of `counts`, with no row twice. Give -1 for padding, and for a token that will be
        discarded: it gets no penalty and is not counted.
      implementation: "cuda", "xla" or None.

    Returns:
      The tokens, and `counts` with them added.
    """
    check = Arguments("sample")
    operands = _check_rows(check, logits, settings) | {"positions": (check.indices("positions", positions, "b"), "b")}
    if counts is None:
        return _run(check, operands, implementation), None
    counts, rows = check.indices("counts", counts, "mv"), check.indices("slots", slots, "b")
    check.nonempty("counts", "m")
    found = _run(check, operands | {"counts": (counts, "mv"), "slots": (rows, "b")}, implementation)
    return found, counts.at[rows, found.tokens].add(2, mode="drop", wrap_negative_indices=False)


def score(
    logits: Float[ArrayLike, "b v"],
    settings: Int[ArrayLike, "b f"],
    tokens: Int[ArrayLike, " b"],
    *,
    implementation: Implementation = None,
) -> Sampled:
    """What `sample` would report had it picked `tokens`. A token outside the vocabulary gives `NOT_FINITE`."""
    check = Arguments("score")
    operands = _check_rows(check, logits, settings) | {"given": (check.indices("tokens", tokens, "b"), "b")}
    return _run(check, operands, implementation)


def count_tokens(prompt: Sequence[int] | np.ndarray, answer: Sequence[int] | np.ndarray, vocabulary: int) -> np.ndarray:
    """A request's row of `counts`: twice the times that each token is in the answer so far, plus 1 if in the prompt."""
    row = 2 * np.bincount(np.asarray(answer, np.int32), minlength=vocabulary).astype(np.int32)
    row[np.asarray(prompt, np.int32)] |= 1
    return row


def _check_rows(check: Arguments, logits: ArrayLike, settings: ArrayLike) -> dict[str, tuple[Array, str]]:
    check.sizes["f"] = WORDS
    values = check.floating("logits", logits, "bv").astype(jnp.float32)
    check.nonempty("logits", "v")
    return {"logits": (values, "bv"), "settings": (check.indices("settings", settings, "bf"), "bf")}


def _run(check: Arguments, operands: Operands, implementation: Implementation) -> Sampled:
    results = {
        "tokens": (jnp.int32, "b"),
        "logprobs": (jnp.float32, "b"),
        "top_tokens": (jnp.int32, "bk"),
        "top_logprobs": (jnp.float32, "bk"),
    }
    sizes, obstacle = {"k": MAX_LOGPROBS}, cuda.obstacle(check.sizes["v"])
    found = run(SAMPLE, operands, results, split="", sizes=sizes, implementation=implementation, obstacle=obstacle)
    return Sampled(**found)
