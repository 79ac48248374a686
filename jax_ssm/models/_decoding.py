"""The compiled steps of beam search that read prompts and tokens."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ssm.models import _limits
from jax_ssm.models._layer import uses_pages
from jax_ssm.models._model import CausalLM, last_real, run_layers
from jax_ssm.models._state import State
from jax_ssm.nn._batch import Batch

_SHORTEST_CHUNK, _LONGEST_CHUNK = 32, 1024
_SMALLEST_CACHE = 256


class Weights:
    """A model taken apart once. Flattening a module at each call of a `jit` would cost as much as a token does."""

    def __init__(self, model: CausalLM) -> None:
        self.leaves, self.structure = jax.tree.flatten(model)

    def run(self, step: Callable[..., Any], carry: Any, *arguments: Any, **static: Any) -> Any:
        """The compiled `step(model, carry, *arguments, **static)`, with `carry` donated."""
        return _run(step, tuple(static.items()), self.structure, self.leaves, carry, arguments)

    def shapes(self, step: Callable[..., Any], carry: Any, *arguments: Any, **static: Any) -> Any:
        """The shapes that `run` would give. The two share one trace."""
        return _run.eval_shape(step, tuple(static.items()), self.structure, self.leaves, carry, arguments)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def _run(step: Callable[..., Any], static: Any, structure: Any, leaves: list[Array], carry: Any, arguments: Any) -> Any:
    model = jax.tree.unflatten(structure, leaves)
    model.eval()  # turns off an adapter's dropout, in this copy alone
    return step(model, carry, *arguments, **dict(static))


def prefill(
    model: CausalLM, weights: Weights, prompts: Sequence[np.ndarray], room: int, num_beams: int
) -> tuple[Array, State]:
    """Each prompt's last hidden features, and a state that can take `room` more tokens.

    Chunks and caches come in powers of two, so few prompts need a new program. It first checks that there is memory
    for `num_beams` such states.
    """
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    longest = int(lengths.max())
    chunk = min(bucket(longest, _SHORTEST_CHUNK), _LONGEST_CHUNK)
    tokens = np.stack([np.pad(prompt, (0, longest + chunk - len(prompt))) for prompt in prompts])
    capacity = bucket(longest + room, _SMALLEST_CACHE) if uses_pages(model.layers) else 0
    _limits.check_capacity(capacity)
    _, state = weights.shapes(_start, None, batch=len(prompts), capacity=capacity)
    _limits.check_memory(state, len(prompts), num_beams, capacity, model.vocabulary)
    carry = weights.run(_start, None, batch=len(prompts), capacity=capacity)
    for first in range(0, longest, chunk):
        carry = weights.run(_read_chunk, carry, tokens[:, first : first + chunk], np.clip(lengths - first, 0, chunk))
    return carry


def bucket(size: int, smallest: int) -> int:
    """The next power of two."""
    return max(smallest, 1 << (size - 1).bit_length())


def _start(model: CausalLM, _: None, *, batch: int, capacity: int) -> tuple[Array, State]:
    return jnp.zeros((batch, model.width), model.dtype), model.init_state(batch, capacity)


def _read_chunk(model: CausalLM, carry: tuple[Array, State], tokens: Array, lengths: Array) -> tuple[Array, State]:
    last, state = carry
    batch = Batch(lengths=lengths, past=state.lengths)
    hidden, layers = run_layers(model, tokens, state.layers, batch)
    return jnp.where(lengths[:, None] > 0, last_real(hidden, batch), last), State(layers, state.lengths + lengths)


def read_token(model: CausalLM, tokens: Array, state: State, **batch: Any) -> tuple[Array, State]:
    """One more token for each row. `batch` has further fields of `Batch`."""
    hidden, layers = run_layers(model, tokens[:, None], state.layers, Batch(past=state.lengths, **batch))
    return hidden[:, 0], State(layers, state.lengths + 1)
