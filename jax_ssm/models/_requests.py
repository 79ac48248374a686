"""Checks the options of `CausalLM.extend` that say where each request's tokens and memory lie."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ssm._core.checks import Arguments
from jax_ssm._core.sequences.options import Slots, check_offsets
from jax_ssm.models._layer import Layer, uses_pages, uses_slots
from jax_ssm.models._state import Pool, State
from jax_ssm.nn._batch import Batch


def locate_tokens(check: Arguments, offsets: ArrayLike | None, num_decoding: int) -> Batch:
    """A batch of rows, or of requests packed into one row. Its offsets are clipped, and never decrease."""
    count, t = check.integer("num_decoding", num_decoding), check.sizes["t"]
    if offsets is None:
        if count:
            check.fail(f"num_decoding is {count}, but offsets is None. Pass offsets, or leave num_decoding out.")
        return Batch()
    borders = check_offsets(check, offsets)
    if count > min(check.sizes["s"], t):
        check.fail(f"num_decoding is {count}, but there are only {check.sizes['s']} requests and {t} tokens.")
    known = not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(offsets))
    if count and known and not np.array_equal(np.asarray(offsets)[: count + 1], np.arange(count + 1)):
        check.fail(f"num_decoding is {count}, so offsets must start with 0, 1, ... {count}. Put those requests first.")
    return Batch(offsets=lax.cummax(borders.clip(0, t)), num_decoding=count)


def locate_memory(
    check: Arguments,
    batch: Batch,
    layers: Sequence[Layer],
    state: State | Pool,
    *,
    slots: Slots | None,
    table: ArrayLike | None,
    past: ArrayLike | None,
) -> Batch:
    """Checks `state`, and adds to `batch` where each request lies in it."""
    if not isinstance(state, State | Pool):
        check.fail(f"state is a {type(state).__name__}. Pass what init_state or init_pool returned.", TypeError)
    if len(state.layers) != len(layers) or not all(map(Layer.owns, layers, state.layers)):
        check.fail("state has other layers than the model. Make it with this model's init_state or init_pool.")
    each = "b" if batch.offsets is None else "s"  # the letter that counts requests
    if isinstance(state, State):
        if any(value is not None for value in (slots, table, past)):
            check.fail("slots, table and past index a pool, but state is not one. Make it with init_pool.")
        return replace(batch, past=check.indices("state.lengths", state.lengths, each))

    by_slot, by_page = uses_slots(layers), uses_pages(layers)
    for name, value, used in ("slots", slots, by_slot), ("table", table, by_page), ("past", past, True):
        if used and value is None:
            check.fail(f"state is a pool, but {name} is None. Pass slots, table and past.")
    found: dict[str, Any] = {"past": check.indices("past", past, each)}
    if by_page:
        found["table"] = check.indices("table", table, each + "q")
    if by_slot:
        if isinstance(slots, tuple) and len(slots) != 2:
            check.fail(f"slots is a tuple of {len(slots)}. Pass one array, or the pair (read, write).")
        read, write = slots if isinstance(slots, tuple) else (slots, slots)
        found["slots"] = (
            jnp.where(found["past"] == 0, -1, check.indices("slots", read, each)),
            check.indices("slots", write, *(("b", "bt") if batch.offsets is None else ("s",))),
        )
    return replace(batch, **found)
