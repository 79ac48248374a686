"""Refuses a call of `generate` that is too large, before anything is compiled or allocated."""

import math
import os
from typing import Any

import jax

from jax_ssm._core.checks import Arguments

_MOST_TOKENS = 2**29
_MOST_CONTINUATIONS = 2**31 - 1  # beam search numbers a prompt's continuations in int32


def check_search(max_new_tokens: int, num_beams: int, vocabulary: int, *, can_end: bool) -> None:
    """Only an answer that stops at its first end token can treat a huge `max_new_tokens` as no limit."""
    check = Arguments("generate")
    if num_beams * vocabulary > _MOST_CONTINUATIONS:
        check.fail(f"num_beams is {num_beams}, but must be at most {_MOST_CONTINUATIONS // vocabulary} for this model.")
    if max_new_tokens > _MOST_TOKENS and (num_beams > 1 or not can_end):
        check.fail(f"max_new_tokens is {max_new_tokens}, but must be at most {_MOST_TOKENS}.")


def check_capacity(capacity: int) -> None:
    if capacity > _MOST_TOKENS:
        Arguments("generate").fail(
            f"max_new_tokens is too large. A prompt and its answer may have at most {_MOST_TOKENS} tokens together."
        )


def check_memory(state: Any, prompts: int, num_beams: int, capacity: int, vocabulary: int) -> None:
    """Counts only a `state` and float32 logits for each beam, so it refuses nothing that could have run."""
    held = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(state))
    needed, memory = num_beams * (held + 4 * prompts * vocabulary), _memory()
    if needed > memory:
        sizes = {"max_new_tokens": capacity > 0, "num_beams": num_beams > 1, "the number of prompts": True}
        Arguments("generate").fail(
            f"this call needs at least {needed / 2**30:,.1f} GiB, but there are {memory / 2**30:,.1f} GiB of memory. "
            f"Lower {' or '.join(name for name, matters in sizes.items() if matters)}."
        )


def _memory() -> float:
    """The bytes of the mesh's devices, or of one device outside a mesh. Infinite where the platform does not say."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    device = chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
    if device.platform == "cpu" and hasattr(os, "sysconf"):
        each: float = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        each = (device.memory_stats() or {}).get("bytes_limit") or math.inf
    return each * max(jax.sharding.get_abstract_mesh().size, 1)
