"""Changes the size of a model's vocabulary."""

import functools
import json
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_ssm._core.checks import Arguments
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm.models._checkpoint.config import MAX_SIZE, parse_json
from jax_ssm.models._checkpoint.source import CONFIG, GENERATION_CONFIG, Source
from jax_ssm.models._vocabulary import Embedding
from jax_ssm.nn._mesh import check_under_mesh, place, split_if_even
from jax_ssm.nn._projection import Settings

if TYPE_CHECKING:
    from jax_ssm.models._model import CausalLM

_TOKEN_KEYS = ("_token_id", "_token_ids", "suppress_tokens", "bad_words_ids")  # how the keys that hold tokens end


def resize_vocabulary(model: "CausalLM", size: int) -> None:
    """All that can fail comes before the first change to `model`."""
    check = Arguments("CausalLM.resize_vocabulary")
    size = check.integer("size", size, minimum=1)
    if size > MAX_SIZE:
        check.fail(f"size is {size}, but must be at most {MAX_SIZE}.")
    check_under_mesh(check, model.settings.mesh_axes)
    tables = {name: table for name in ("embed", "unembed") if (table := getattr(model, name)) is not None}
    for name, table in tables.items():
        if type(table) is not Embedding:
            check.fail(f"{name} has been replaced by a {type(table).__name__}. Resize before you replace it.")

    source = replace(model.source, config=json.dumps(model.config | {"vocab_size": size}))
    if size < model.vocabulary:
        source = _without_lost_tokens(check, source, size)
        if lost := [token for token in model.source.end_tokens(check) if token >= size]:
            warnings.warn(
                f"{check.op}: a size of {size} removes the end tokens {lost}, which leaves "
                f"{list(source.end_tokens(check)) or 'none'}. To end texts at another token, pass eos_id to generate.",
                stacklevel=3,
            )
    resized = {name: _resized(table.embedding[...], size, model.settings) for name, table in tables.items()}
    for name, table in resized.items():
        setattr(model, name, table)
    model.source, model.vocabulary = source, size


@functools.partial(jax.jit, static_argnums=(1, 2))
def _resized(table: Array, size: int, settings: Settings) -> Embedding:
    """A new module, since the size decides whether tensor parallelism can split the rows."""
    (old, width), axes = table.shape, settings.mesh_axes
    table = place(table, axes, None, split_if_even(axes, width, "fsdp"))
    mean = table.mean(axis=0, keepdims=True, dtype=at_least_float32(table.dtype)).astype(table.dtype)
    rows = table[:size] if size <= old else jnp.concatenate([table, jnp.repeat(mean, size - old, axis=0)])
    initializer: Any = lambda *_: rows  # noqa: E731
    return Embedding(size, width, replace(settings, param_dtype=table.dtype), initializer, nnx.Rngs(0))


def _without_lost_tokens(check: Arguments, source: Source, size: int) -> Source:
    """`transformers` cannot build a model whose padding token is outside the vocabulary, even if that is a default."""
    config = _below(size, {"pad_token_id": None} | parse_json(check, CONFIG, source.config))
    files = dict(source.files)
    if GENERATION_CONFIG in files:
        settings = parse_json(check, GENERATION_CONFIG, files[GENERATION_CONFIG])
        files[GENERATION_CONFIG] = json.dumps(_below(size, settings), indent=2).encode()
    return Source(json.dumps(config), tuple(files.items()))


def _below(size: int, values: dict[str, Any]) -> dict[str, Any]:
    """`values` without the tokens from `size` on. A key that is left with no token becomes null."""

    def is_lost(item: Any) -> bool:
        return any(isinstance(token, int | float) and token >= size for token in jax.tree.leaves(item))

    def kept(value: Any) -> Any:
        return ([item for item in value if not is_lost(item)] or None) if isinstance(value, list) else None

    return values | {key: kept(value) for key, value in values.items() if key.endswith(_TOKEN_KEYS) and is_lost(value)}
