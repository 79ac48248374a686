"""Refuses a call of `generate`, or an engine, that is too large, before anything is compiled or allocated."""

import math
import os
from collections.abc import Sequence
from typing import Any

import jax

from jax_ssm._core.checks import Arguments

MOST_TOKENS = 2**29
_MOST_CONTINUATIONS = 2**31 - 1  # beam search numbers a prompt's continuations in int32


def check_search(max_new_tokens: int, num_beams: int, vocabulary: int, *, can_end: bool) -> None:
    """Only an answer that stops at its first end token can treat a huge `max_new_tokens` as no limit."""
    check = Arguments("generate")
    if num_beams * vocabulary > _MOST_CONTINUATIONS:
        check.fail(f"num_beams is {num_beams}, but must be at most {_MOST_CONTINUATIONS // vocabulary} for this model.")
    if max_new_tokens > MOST_TOKENS and (num_beams > 1 or not can_end):
        check.fail(f"max_new_tokens is {max_new_tokens}, but must be at most {MOST_TOKENS}.")


def check_capacity(capacity: int) -> None:
    if capacity > MOST_TOKENS:
        Arguments("generate").fail(
            f"max_new_tokens is too large. A prompt and its answer may have at most {MOST_TOKENS} tokens together."
        )


def check_memory(state: Any, prompts: int, num_beams: int, capacity: int, vocabulary: int) -> None:
    """Counts only a `state` and float32 logits for each beam, so it refuses no search that could have run."""
    held = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(state))
    memory = device_memory(default_device()) * max(jax.sharding.get_abstract_mesh().size, 1)
    sizes = [*["max_new_tokens"] * (capacity > 0), "num_beams", "the number of prompts"]
    check_fits(Arguments("generate"), num_beams * (held + 4 * prompts * vocabulary), memory, sizes)


def check_answers(tokens: int) -> None:
    """Answers that nothing can end early must fit in the host's memory, as lists of this many tokens in all."""
    check_fits(Arguments("generate"), 8 * tokens, _host_memory(), ["max_new_tokens", "the number of prompts"])


def check_fits(check: Arguments, needed: int, memory: float, sizes: Sequence[str]) -> None:
    if needed > memory:
        check.fail(
            f"this call needs at least {needed / 2**30:,.1f} GiB, but there are {memory / 2**30:,.1f} GiB of memory. "
            f"Lower {' or '.join(sizes)}."
        )


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def device_memory(device: Any) -> float:
    """In bytes. It is infinite where the platform does not say."""
    return _host_memory() if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit") or math.inf


def _host_memory() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
