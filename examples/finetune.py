"""Fine-tunes a checkpoint on packed documents, with float32 weights and bfloat16 compute, and saves it."""

import argparse
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from tqdm import trange
from transformers import PreTrainedTokenizerFast
from transformers.utils import cached_file

from jax_ssm import models

CHUNK = 64  # tokens of each row whose logits are held at once


def packed(documents: Sequence[Sequence[int]], batch: int, length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Endless batches of tokens and segment ids, each `(batch, length + 1)`, with no padding."""
    tokens = np.concatenate(documents).astype(np.int32)
    ids = np.repeat(np.arange(len(documents), dtype=np.int32), [len(document) for document in documents])
    rng = np.random.default_rng(0)
    while True:
        laps, at = np.divmod(rng.integers(len(tokens), size=(batch, 1)) + np.arange(length + 1), len(tokens))
        yield tokens[at], (ids[at] + laps * len(documents)).astype(np.int32)


def loss(model: models.CausalLM, tokens: Array, segment_ids: Array) -> Array:
    hidden = model.hidden(tokens[:, :-1], segment_ids=segment_ids[:, :-1])
    counted = segment_ids[:, 1:] == segment_ids[:, :-1]  # no document predicts the start of the next

    @jax.checkpoint
    def token_losses(column: tuple[Array, Array]) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.head(column[0]), column[1])

    losses = jax.lax.map(token_losses, (hidden.swapaxes(0, 1), tokens[:, 1:].T), batch_size=CHUNK)
    return jnp.where(counted, losses.T, 0).sum() / jnp.maximum(counted.sum(dtype=losses.dtype), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint's folder, or its id on the Hugging Face hub")
    parser.add_argument("out", help="the folder to save to")
    parser.add_argument("--text", type=Path, nargs="+", metavar="FILE", help="UTF-8 documents (default: Python's help)")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    arguments = parser.parse_args()

    def read(path: Path) -> str:
        try:
            return path.read_text("utf-8-sig")
        except OSError as error:
            parser.error(str(error))
        except UnicodeDecodeError as error:
            parser.error(f"{path} is not UTF-8 ({error}). Save it as UTF-8.")

    texts = list(map(read, arguments.text) if arguments.text else topics.values())
    model = models.load(arguments.model, param_dtype=jnp.float32, dtype=jnp.bfloat16, remat=True)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=cached_file(arguments.model, "tokenizer.json"))
    end = jax.tree.leaves(model.config.get("eos_token_id"))[:1]  # a config has an id, a list, or none
    documents = [[*tokens, *end] for tokens in tokenizer(texts, verbose=False).input_ids]
    batches = packed(documents, arguments.batch, arguments.length)

    def kernels(weights: nnx.State) -> Any:
        return jax.tree.map_with_path(lambda path, _: "kernel" in jax.tree_util.keystr(path), weights)

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(arguments.learning_rate, mask=kernels))
    structure, weights, *constants = nnx.split(model, nnx.Param, ...)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Any, moments: Any, batch: tuple[Array, Array]) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(lambda each: loss(nnx.merge(structure, each, *constants), *batch))(
            weights
        )
        updates, moments = optimizer.update(gradients, moments, weights)
        return optax.apply_updates(weights, updates), moments, value

    moments = jax.jit(optimizer.init)(weights)
    for i in (progress := trange(arguments.steps, desc="Fine-tuning", unit="step")):
        weights, moments, value = step(weights, moments, next(batches))
        if i % 10 == 0 or i + 1 == arguments.steps:
            progress.write(f"step {i}: loss {value:.4f}")
    nnx.update(model, weights)
    models.save(model, arguments.out)
    print(f'Saved. Try it: python -m jax_ssm generate {arguments.out} "The for statement"')


if __name__ == "__main__":
    main()
