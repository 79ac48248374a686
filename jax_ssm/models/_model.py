"""The one model that serves every family."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float, Int, Shaped

from jax_ssm._core.call import Implementation
from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.sequences.options import Slots
from jax_ssm._core.sharding import gathered
from jax_ssm._ops.cross_entropy.api import check_weights, linear_cross_entropy, mean
from jax_ssm.models import _families
from jax_ssm.models._checkpoint.config import Config, parse_json
from jax_ssm.models._checkpoint.source import Source
from jax_ssm.models._layer import Layer, Policy, check_remat, run_layer
from jax_ssm.models._requests import locate_memory, locate_tokens
from jax_ssm.models._resize import resize_vocabulary
from jax_ssm.models._state import LayerState, Pool, State
from jax_ssm.models._stream import Stream
from jax_ssm.models._successors import from_predecessor, from_successor
from jax_ssm.models._vocabulary import Embedding, cross_entropy
from jax_ssm.nn._batch import Batch, check_batch
from jax_ssm.nn._initializers import check_rngs
from jax_ssm.nn._mesh import MeshAxes, zeros
from jax_ssm.nn._norm import RMSNorm
from jax_ssm.nn._part import Capacity, Routing
from jax_ssm.nn._projection import Settings

StateOrPool = TypeVar("StateOrPool", State, Pool)


class CausalLM(nnx.Module):
    """A language model of any supported family. `load` opens a checkpoint; this starts at random.

    Args:
      config: The contents of a `config.json` of `transformers`, for one of the supported families.
      dtype: To compute in; by default `param_dtype`. The residual stream is never narrower than float32.
      param_dtype: Of the parameters, though `A_log`, `dt_bias` and `D` are never narrower than float32.
      mesh_axes: How to shard the parameters. Build the model under `jax.set_mesh`.
      remat: Whether the backward pass recomputes each layer, to keep only the layers' inputs. A policy of
        `jax.checkpoint` also keeps what it chooses.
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
        remat: bool | Policy = False,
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
        check_rngs(check, rngs)
        self.remat = check_remat(check, remat)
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
        tokens: Int[ArrayLike, "b t"] | None,
        *,
        embeddings: Float[ArrayLike, "b t width"] | None = None,
        lengths: Int[ArrayLike, " b"] | None = None,
        segment_ids: Int[ArrayLike, "b t"] | None = None,
        time_axis_name: str | None = None,
    ) -> Float[Array, "b t width"]:
        """The call up to its final norm. Give the result to `head` in pieces, and the logits are never all held.

        `embeddings` take the place of the table's rows, before any multiplier. `tokens` may then be None.
        """
        check = Arguments("CausalLM")
        if tokens is None and embeddings is None:
            check.fail("tokens is None. Pass tokens, or embeddings.", TypeError)
        ids = None if tokens is None else check.indices("tokens", tokens, "bt")
        return self._read(check, ids, embeddings, lengths, segment_ids, time_axis_name)[0]

    def log_probs(
        self,
        tokens: Int[ArrayLike, "b t"],
        *,
        temperature: float = 1.0,
        embeddings: Float[ArrayLike, "b t width"] | None = None,
        lengths: Int[ArrayLike, " b"] | None = None,
        segment_ids: Int[ArrayLike, "b t"] | None = None,
        time_axis_name: str | None = None,
    ) -> Float[Array, "b t"]:
        """The float32 log-probability of each token, given the real tokens before it in its segment.

        It is 0 for a segment's first token and for padding. `temperature` is static and divides the logits. The other
        options are those of `hidden`.
        """
        check = Arguments("CausalLM.log_probs")
        ids = check.indices("tokens", tokens, "bt")
        if not 0 < (temperature := check.real("temperature", temperature)) < math.inf:
            check.fail(f"temperature is {temperature}, but must be positive and finite. For the model's own, pass 1.")
        hidden, batch, _ = self._read(check, ids, embeddings, lengths, segment_ids, time_axis_name)
        losses = self._cross_entropy(hidden, self._labels(ids, batch), None, temperature)
        return from_predecessor(-losses, batch, 0)

    def loss(
        self,
        tokens: Int[ArrayLike, "b t"],
        *,
        weights: Shaped[ArrayLike, "b t"] | None = None,
        balance: float = 0.0,
        embeddings: Float[ArrayLike, "b t width"] | None = None,
        lengths: Int[ArrayLike, " b"] | None = None,
        segment_ids: Int[ArrayLike, "b t"] | None = None,
        time_axis_name: str | None = None,
    ) -> Float[Array, ""]:
        """The float32 mean of `-log_probs` over the tokens that have a predecessor, or 0 if their total weight is 0.

        Args:
          tokens: Whole sequences. The model shifts them to make its labels.
          weights: The weight of each token where it is predicted, such as a mask of the assistant's tokens.
          balance: Static. Adds this multiple of the routers' load-balancing loss, in a model that has any. That loss
            pools all the layers and all the real tokens, whatever their `weights`.
          embeddings: As for `hidden`. `tokens` are still the labels.
          lengths: The real tokens of each row, which come first.
          segment_ids: The documents of packed rows, and negative for padding. No token is predicted from another's.
          time_axis_name: Inside `shard_map`, the axis that splits time. Each shard gets the loss of the whole rows.
        """
        check = Arguments("CausalLM.loss")
        ids = check.indices("tokens", tokens, "bt")
        wide = at_least_float32(self.dtype)
        given = None if weights is None else check_weights(check, weights, wide, "bt")
        if not 0 <= (balance := check.real("balance", balance)) < math.inf:
            check.fail(f"balance is {balance}, but must be finite and not negative.")
        hidden, batch, routings = self._read(check, ids, embeddings, lengths, segment_ids, time_axis_name)
        labels = self._labels(ids, batch)
        factors = (labels >= 0).astype(wide) if given is None else from_successor(given, batch, 0)
        sums = self._cross_entropy(hidden, labels, factors), factors.sum()
        loss = mean(*_over_time(sums, batch))
        if not (balance and routings):
            return loss
        pooled: Routing = jax.tree.map(lambda *each: sum(each), *routings)
        return loss + balance * _over_time(pooled, batch).balance()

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

    def _read(
        self,
        check: Arguments,
        tokens: Array | None,
        embeddings: ArrayLike | None,
        lengths: ArrayLike | None,
        segment_ids: ArrayLike | None,
        time_axis_name: str | None,
    ) -> tuple[Array, Batch, tuple[Routing, ...]]:
        """Checks the options of `hidden`, and runs the layers."""
        check.names["d"], check.sizes["d"] = "width", self.width
        x = check.optional("embeddings", embeddings, "btd")
        batch = check_batch(check, lengths=lengths, segment_ids=segment_ids, time_axis_name=time_axis_name)
        if x is None:
            assert tokens is not None
            stream = _start(self, _embed(self, tokens, batch))
        else:
            stream = _start(self, batch.zero_padding(gathered(x, 2)))
        for layer in self.layers:
            stream = stream.through_layer(layer, batch, self.remat)
        return batch.zero_padding(stream.through_norm(self.norm, self.settings)), batch, stream.routings

    def _labels(self, tokens: Array, batch: Batch) -> Array:
        """Each token's successor, or -1. A negative token is outside the vocabulary, and must not pass for ignored."""
        return from_successor(jnp.where(tokens < 0, jnp.iinfo(jnp.int32).max, tokens), batch, -1)

    def _cross_entropy(self, hidden: Array, labels: Array, weights: Array | None, temperature: float = 1.0) -> Array:
        """The weighted sum of the losses. Without `weights`, each of them."""
        table = self.embed if self.unembed is None else self.unembed
        if type(table) is not Embedding or type(self).head is not CausalLM.head:  # only a call gives these logits
            losses = cross_entropy(self.head(hidden) / temperature, labels)
            return losses if weights is None else (weights * losses).sum()
        return linear_cross_entropy(
            hidden,
            table.embedding[...],
            labels,
            weights=weights,
            scale=self.logit_multiplier / temperature,
            reduction="none" if weights is None else "sum",
            implementation=self.settings.implementation,
        )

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
    model: CausalLM, tokens: Array, states: tuple[LayerState, ...], batch: Batch
) -> tuple[Array, tuple[Any, ...]]:
    """The hidden features after the final norm, and each layer's new state."""
    x, finals = _start(model, _embed(model, tokens, batch)).x, []
    # The last layer is followed by the first, in vain, so that it needs no trace of its own.
    for layer, state, following in zip(model.layers, states, [*model.layers[1:], *model.layers[:1]], strict=True):
        upcoming = following.first_matrix() if x.shape[1] == 1 and isinstance(following, Layer) else None
        x, final, _ = run_layer(layer, x, state, replace(batch, upcoming=upcoming), remat=False)
        finals.append(final)
    return batch.zero_padding(Stream(x).through_norm(model.norm, model.settings)), tuple(finals)


def _embed(model: CausalLM, tokens: Array, batch: Batch) -> Array:
    real = batch.real_tokens(tokens.shape[1])
    return model.embed(tokens if real is None else jnp.where(real, tokens, 0))


def _start(model: CausalLM, embeddings: Array) -> Stream:
    return Stream(embeddings.astype(at_least_float32(model.dtype)) * model.embedding_multiplier)


def _over_time(sums: Any, batch: Batch) -> Any:
    return sums if batch.time_axis_name is None else lax.psum(sums, batch.time_axis_name)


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
    if check.floating_dtype(name, dtype).name not in ("float32", "bfloat16", "float16", "float64"):
        check.fail(f"{name} is {jnp.dtype(dtype).name}. Use float32, bfloat16 or float16.", TypeError)
    return jnp.dtype(dtype)
