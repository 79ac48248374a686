"""The one model that serves every family."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float, Int

from jax_ssm._core.call import Implementation
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.sequences.options import Slots
from jax_ssm._core.sharding import gathered
from jax_ssm.models import _families
from jax_ssm.models._checkpoint.config import Config, parse_json
from jax_ssm.models._checkpoint.source import Source
from jax_ssm.models._layer import Layer, run_layer
from jax_ssm.models._requests import locate_memory, locate_tokens
from jax_ssm.models._resize import resize_vocabulary
from jax_ssm.models._state import LayerState, Pool, State
from jax_ssm.models._vocabulary import Embedding
from jax_ssm.nn._batch import Batch, check_batch
from jax_ssm.nn._mesh import MeshAxes, zeros
from jax_ssm.nn._norm import RMSNorm
from jax_ssm.nn._part import Capacity
from jax_ssm.nn._projection import Settings

StateOrPool = TypeVar("StateOrPool", State, Pool)


class CausalLM(nnx.Module):
    """A language model of any supported family. `load` opens a checkpoint; this starts at random.

    Args:
      config: The contents of a `config.json` of `transformers`, for one of the supported families.
      dtype: To compute in; by default `param_dtype`. The residual stream is never narrower than float32.
      param_dtype: Of the parameters, though `A_log`, `dt_bias` and `D` are never narrower than float32.
      mesh_axes: How to shard the parameters. Build the model under `jax.set_mesh`.
      remat: Whether the backward pass recomputes each layer, to keep only the layers' inputs.
      implementation: As for the ops.
      rngs: For the initialisation.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> from flax import nnx
      >>> config = {"model_type": "mamba", "vocab_size": 256, "hidden_size": 16, "num_hidden_layers": 2}
      >>> jax.eval_shape(lambda: CausalLM(config, rngs=nnx.Rngs(0))(jnp.zeros((3, 5), int))).shape
      (3, 5, 256)
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        mesh_axes: MeshAxes | None = None,
        remat: bool = False,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        check = Arguments("CausalLM")
        if not isinstance(config, Mapping):
            check.fail(f"config is a {type(config).__name__}. Pass a dict, or call load for a checkpoint.", TypeError)
        values = _families.language_model(Config(check, config))
        self.source = Source(json.dumps(values, default=partial(_as_json, check)))
        keys = Config(check, self.config)
        plan = _families.describe(keys)
        held = _floating_dtype(check, "param_dtype", param_dtype)
        self.dtype = held if dtype is None else _floating_dtype(check, "dtype", dtype)
        self.settings = settings = Settings(self.dtype, held, mesh_axes, implementation)
        settings.check(check)
        self.remat = check.flag("remat", remat)
        self.vocabulary, self.width = plan.vocabulary, plan.width
        self.embedding_multiplier, self.logit_multiplier = plan.embedding_multiplier, plan.logit_multiplier

        deviation = keys.nonnegative("initializer_range", 0.0) if keys.has("initializer_range") else None
        init = None if deviation is None else nnx.initializers.normal(deviation)
        self.embed = Embedding(plan.vocabulary, plan.width, settings, init, rngs)
        make_norm = partial(RMSNorm, plan.width, plan.epsilon, settings, zero_centered=plan.zero_centered_norms)
        self.layers = nnx.List([Layer(each, plan.width, make_norm, settings, init, rngs) for each in plan.layers])
        self.norm = make_norm()
        self.unembed = None if plan.tied else Embedding(plan.vocabulary, plan.width, settings, init, rngs)

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the config. Of a multimodal one, this is the language model's part."""
        return parse_json(Arguments("CausalLM"), "config", self.source.config)

    def __call__(
        self,
        tokens: Int[ArrayLike, "b t"],
        *,
        lengths: Int[ArrayLike, " b"] | None = None,
        segment_ids: Int[ArrayLike, "b t"] | None = None,
        time_axis_name: str | None = None,
    ) -> Float[Array, "b t vocabulary"]:
        """The float32 logits of each token's successor. The options are those of `jax_ssm.ssd`; padding gives zeros."""
        return self.head(self.hidden(tokens, lengths=lengths, segment_ids=segment_ids, time_axis_name=time_axis_name))

    def hidden(
        self,
        tokens: Int[ArrayLike, "b t"],
        *,
        lengths: Int[ArrayLike, " b"] | None = None,
        segment_ids: Int[ArrayLike, "b t"] | None = None,
        time_axis_name: str | None = None,
    ) -> Float[Array, "b t width"]:
        """The call up to its final norm. Give the result to `head` in pieces, and the logits are never all held."""
        check = Arguments("CausalLM")
        ids = check.indices("tokens", tokens, "bt")
        batch = check_batch(check, lengths=lengths, segment_ids=segment_ids, time_axis_name=time_axis_name)
        return run_layers(self, ids, None, batch)[0]

    def head(self, hidden: Float[ArrayLike, "*rows width"]) -> Float[Array, "*rows vocabulary"]:
        """Float32 logits from the result of `hidden`."""
        check = Arguments("CausalLM")
        x = check.floating("hidden", hidden)
        if x.shape[-1:] != (self.width,):
            check.fail(f"hidden has shape {x.shape}, but must be (..., {self.width}).")
        table = self.embed if self.unembed is None else self.unembed
        return table.attend(x.astype(self.dtype)) * self.logit_multiplier

    def resize_vocabulary(self, size: int) -> None:
        """Gives the embedding, the head and the config `size` tokens, in place. Call it under the model's mesh, if any.

        New rows start at the mean of the old ones. Shrinking keeps the first `size` tokens, and removes the others from
        the config and the generation config. It warns if that removes an end token.
        """
        resize_vocabulary(self, size)

    def init_state(self, batch: int, capacity: int) -> State:
        """The fresh state of `batch` rows. Attention gets room for `capacity` tokens a row, or for its window."""
        check = Arguments("CausalLM")
        rows, cells = check.integer("batch", batch), check.integer("capacity", capacity)
        layers = tuple(layer.allocate(Capacity(rows, rows, cells, pooled=False)) for layer in self.layers)
        return State(layers, zeros((rows,), jnp.int32, self.settings.mesh_axes))

    def init_pool(self, slots: int, pages: int, page_size: int = 16) -> Pool:
        """Room for a scheduler to hand out: `slots` recurrent states, and `pages` of `page_size` cached tokens."""
        check = Arguments("CausalLM")
        capacity = Capacity(
            check.integer("slots", slots, minimum=1),
            check.integer("pages", pages),
            check.integer("page_size", page_size, minimum=1),
            pooled=True,
        )
        return Pool(tuple(layer.allocate(capacity) for layer in self.layers))

    def extend(
        self,
        tokens: Int[ArrayLike, "b t"],
        state: StateOrPool,
        *,
        lengths: Int[ArrayLike, " b"] | None = None,
        mask: Bool[ArrayLike, "b t"] | Int[ArrayLike, "b t"] | None = None,
        offsets: Int[ArrayLike, " s+1"] | None = None,
        num_decoding: int = 0,
        slots: Slots | None = None,
        table: Int[ArrayLike, "s pages"] | None = None,
        past: Int[ArrayLike, " s"] | None = None,
        logits: Literal["all", "last"] = "all",
    ) -> tuple[Float[Array, "b *t vocabulary"], StateOrPool]:
        """Continues each row by a prompt or a token. Under `jit`, donate `state` and it is updated in place.

        Args:
          tokens: The new tokens.
          state: From `init_state` or `init_pool`, or from the last call.
          lengths: The real tokens of each row, which come first.
          mask: In place of `lengths`: true or 1 at the real tokens, with padding anywhere.
          offsets: In place of either, for one row of `tokens`: request `i` is its tokens `offsets[i]:offsets[i + 1]`.
            The state, or `slots`, `table` and `past`, then have a row for each request, and so has `logits="last"`.
          num_decoding: Static, with `offsets`. Promises that `offsets[i] = i` for all `i <= num_decoding`, so that
            those requests can take the kernels for one token. It changes only the speed.
          slots: With a pool: each row's recurrent slot, or a pair `(read, write)`, as for `jax_ssm.ssd`.
          table: With a pool: each row's pages, in order. A model without attention needs none.
          past: With a pool: the tokens that each row already holds. At 0 it starts afresh, whatever its slot holds.
          logits: "all", or "last" for only each row's last real token.

        Returns:
          Float32 logits, which are zero for padding, and the new state.
        """
        check = Arguments("CausalLM.extend")
        ids = check.indices("tokens", tokens, "bt")
        if logits not in ("all", "last"):
            check.fail(f'logits is {logits!r}. Use "all" or "last".')
        layouts = {"lengths": lengths, "mask": mask, "offsets": offsets}
        if len(given := [name for name, value in layouts.items() if value is not None]) > 1:
            check.fail(f"got {' and '.join(given)}. Pass at most one.")
        batch = locate_tokens(check, offsets, num_decoding)
        batch = locate_memory(check, batch, self.layers, state, slots=slots, table=table, past=past)

        t = ids.shape[1]
        if mask is not None:
            real = gathered(check.shaped("mask", check.array("mask", mask), "bt").astype(bool), 1)
            order = jnp.argsort(~real, axis=1, stable=True)  # the real tokens first
            ids, batch = _along_time(ids, order), replace(batch, lengths=real.sum(axis=1, dtype=jnp.int32))
            if batch.slots is not None and batch.slots[1].ndim == 2:
                batch = replace(batch, slots=(batch.slots[0], _along_time(batch.slots[1], order)))
        elif lengths is not None:
            batch = replace(batch, lengths=jnp.clip(check.indices("lengths", lengths, "b"), 0, t))

        hidden, layers = run_layers(self, ids, state.layers, batch)
        if logits == "last":
            hidden = last_real(hidden, batch)
        elif mask is not None:
            hidden = _along_time(hidden, jnp.argsort(order, axis=1))
        final: Any = Pool(layers) if isinstance(state, Pool) else State(layers, state.lengths + batch.new_tokens(t))
        return self.head(hidden), final


def run_layers(
    model: CausalLM, tokens: Array, states: tuple[LayerState, ...] | None, batch: Batch
) -> tuple[Array, tuple[Any, ...]]:
    """The hidden features after the final norm, and each layer's new state."""
    real = batch.real_tokens(tokens.shape[1])
    x = model.embed(tokens if real is None else jnp.where(real, tokens, 0))
    x = x.astype(at_least_float32(model.dtype)) * model.embedding_multiplier
    finals = []
    for layer, state in zip(model.layers, states or [None] * len(model.layers), strict=True):
        x, final = run_layer(layer, x, state, batch, remat=model.remat and states is None)
        finals.append(final)
    return batch.zero_padding(model.norm(x).astype(model.dtype)), tuple(finals)


def last_real(hidden: Array, batch: Batch) -> Array:
    """Each sequence's last features, from `(b, t, width)` with zeros at padding. An empty sequence gives zeros."""
    hidden = gathered(hidden, 1)
    if batch.offsets is not None:
        padded = jnp.pad(hidden[0], [(1, 0), (0, 0)])
        return padded[jnp.where(jnp.diff(batch.offsets) > 0, batch.offsets[1:], 0)]
    if hidden.shape[1] == 0:
        return hidden.sum(axis=1)
    if batch.lengths is None:
        return hidden[:, -1]
    return _along_time(hidden, jnp.maximum(batch.lengths - 1, 0)[:, None])[:, 0]


def _along_time(x: Array, indices: Array) -> Array:
    return jnp.take_along_axis(gathered(x, 1), indices.reshape(indices.shape + (1,) * (x.ndim - 2)), axis=1)


def _as_json(check: Arguments, value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray):
        check.fail(f"config holds {value!r}. Use only numbers, strings, booleans, None, lists and dicts.", TypeError)
    return value.tolist()


def _floating_dtype(check: Arguments, name: str, dtype: DTypeLike) -> jnp.dtype:
    if jnp.dtype(dtype).name not in ("float32", "bfloat16", "float16", "float64"):
        check.fail(f"{name} is {jnp.dtype(dtype).name}. Use float32, bfloat16 or float16.", TypeError)
    return jnp.dtype(dtype)
