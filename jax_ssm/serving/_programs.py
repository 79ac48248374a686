"""What runs on the device. The runner compiles these functions."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._ops.sample.api import Sampled, sample, score
from jax_ssm.models._model import CausalLM, last_real, run_layers
from jax_ssm.models._state import LayerState
from jax_ssm.nn._batch import Batch
from jax_ssm.serving._inputs import ON_DEVICE, Inputs, unpack
from jax_ssm.serving._sizes import PAGE, Shape, Sizes, pages_for


class Carry(NamedTuple):
    """All that an engine keeps on the device, apart from the weights.

    Attributes:
      layers: The pool.
      newest: The token that each seat's request picked last.
      table: Each seat's pages, if the model has attention.
      counts: Each seat's tokens, for the penalties.
    """

    layers: tuple[LayerState, ...]
    newest: Array
    table: Array | None
    counts: Array | None


def allocate(model: CausalLM, sizes: Sizes) -> Carry:
    return Carry(
        model.init_pool(max(sizes.slots, 1), sizes.pages, PAGE).layers,
        jnp.zeros(sizes.seats, jnp.int32),
        jnp.full((sizes.seats, pages_for(sizes.max_length)), -1, jnp.int32) if sizes.pages else None,
        jnp.zeros((sizes.seats, model.vocabulary), jnp.int32) if sizes.penalties else None,
    )


def decode(model: CausalLM, carry: Carry, packed: Array, *, shape: Shape, alone: bool) -> tuple[Carry, Array]:
    """Takes `shape.steps` tokens for each row. The report is `(steps, rows, words)`.

    Args:
      alone: The pool has room for one request only. The kernels are faster if they need not look up its slot, and any
        steps past its end harm nobody.
    """
    inputs = unpack(shape, packed)
    carry, table = _add_pages(carry, inputs)

    def step(state: tuple[Carry, Array, Array], i: Array) -> tuple[tuple[Carry, Array, Array], Array]:
        (carry, tokens, behind), active = state, i < inputs.length
        read = jnp.where(active, jnp.where(i <= inputs.keep, inputs.read, inputs.write), -1)
        write = jnp.where(active, jnp.where(i < inputs.keep, inputs.read, inputs.write), -1)
        # A slot must be up to date when its request leaves it, and when the call ends.
        defers = (read == write) & (i + 1 != inputs.keep) & (i + 1 < inputs.length)
        lengths, slots = (None, None) if alone else (active.astype(jnp.int32), (read, write))
        batch = Batch(lengths=lengths, slots=slots, past=inputs.past + i, table=table, behind=behind, defers=defers)
        hidden, layers = run_layers(model, tokens[:, None], carry.layers, batch)
        seats = jnp.where(active, inputs.seat, -1)
        carry, picked = _pick(model, carry._replace(layers=layers), hidden[:, 0], inputs, seats, inputs.past + i + 1)
        return (carry, picked.tokens, jnp.where(defers, behind + 1, 0)), _report(picked)

    pairs = zip(model.layers, carry.layers, strict=True)
    layers = tuple(layer.with_backlog(state, shape.rows, shape.steps) for layer, state in pairs)
    start = carry._replace(layers=layers), _decoding_tokens(carry, inputs, shape), jnp.zeros_like(inputs.length)
    (carry, _, _), reports = lax.scan(step, start, jnp.arange(shape.steps, dtype=jnp.int32), unroll=shape.steps == 1)
    return carry._replace(layers=tuple(state.without_backlog() for state in carry.layers)), reports


def extend(
    model: CausalLM, carry: Carry, packed: Array, *, shape: Shape, step_tokens: int
) -> tuple[Carry, tuple[Array, Array]]:
    """Takes one step with prompts. Beside the report it gives the hidden features, padded to `step_tokens`."""
    inputs = unpack(shape, packed)
    carry, table = _add_pages(carry, inputs)
    tokens = jnp.concatenate([_decoding_tokens(carry, inputs, shape), inputs.tokens[shape.decoding :]])
    batch = Batch(
        offsets=jnp.pad(jnp.cumsum(inputs.length, dtype=jnp.int32), (1, 0)),
        num_decoding=shape.decoding,
        slots=(inputs.read, inputs.write),
        past=inputs.past,
        table=table,
    )
    hidden, layers = run_layers(model, tokens[None], carry.layers, batch)
    seats, positions = jnp.where(inputs.samples > 0, inputs.seat, -1), inputs.past + inputs.length
    carry, picked = _pick(model, carry._replace(layers=layers), last_real(hidden, batch), inputs, seats, positions)
    return carry, (_report(picked)[None], jnp.pad(hidden[0], [(0, step_tokens - shape.tokens), (0, 0)]))


def score_tokens(model: CausalLM, hidden: Array, rows: Array) -> Array:
    """Each row is an index into `hidden`, the token that follows there, and the sampler's settings."""
    logits = model.head(hidden.at[rows[:, 0]].get(mode="clip"))
    return _report(score(logits, rows[:, 2:], rows[:, 1], implementation=model.settings.implementation))


def put_row(array: Array, index_and_row: Array) -> Array:
    return array.at[index_and_row[0]].set(index_and_row[1:], mode="drop", wrap_negative_indices=False)


def _add_pages(carry: Carry, inputs: Inputs) -> tuple[Carry, Array | None]:
    """Also gives the table of this call's rows."""
    if carry.table is None:
        return carry, None
    seat, index, page = inputs.new_pages.T
    table = carry.table.at[seat, index].set(page, mode="drop", wrap_negative_indices=False)
    return carry._replace(table=table), table.at[inputs.seat].get(mode="clip")


def _decoding_tokens(carry: Carry, inputs: Inputs, shape: Shape) -> Array:
    given = inputs.tokens[: shape.decoding]
    return jnp.where(given == ON_DEVICE, carry.newest.at[inputs.seat[: shape.decoding]].get(mode="clip"), given)


def _pick(
    model: CausalLM, carry: Carry, hidden: Array, inputs: Inputs, seats: Array, positions: Array
) -> tuple[Carry, Sampled]:
    picked, counts = sample(
        model.head(hidden),
        inputs.settings,
        positions,
        carry.counts,
        seats,
        implementation=model.settings.implementation,
    )
    newest = carry.newest.at[seats].set(picked.tokens, mode="drop", wrap_negative_indices=False)
    return carry._replace(newest=newest, counts=counts), picked


def _report(picked: Sampled) -> Array:
    """One int32 array, so that it takes one transfer: the token and the likeliest, and then their log-probabilities."""
    logprobs = jnp.column_stack([picked.logprobs, picked.top_logprobs])
    return jnp.column_stack([picked.tokens, picked.top_tokens, lax.bitcast_convert_type(logprobs, jnp.int32)])
