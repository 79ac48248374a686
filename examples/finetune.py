"""Fine-tunes a checkpoint on documents or chat transcripts, whole or with LoRA, and saves it."""

import argparse
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from tqdm import trange
from transformers import PreTrainedTokenizerBase

from finetune_data.answers import documents_of
from finetune_data.batches import Batch, Document, whole_documents, windows
from finetune_data.files import BadData, read_text, read_transcripts
from jax_ssm import models
from jax_ssm._command.checkpoint import open_tokenizer  # so that training sees the tokens that `generate` will
from jax_ssm._core.checks import Arguments
from jax_ssm.models._checkpoint.save import checked_target


def train(
    model: models.CausalLM, trained: Any, batches: Iterator[Batch], steps: int, learning_rate: float, balance: float
) -> None:
    """Updates the variables that the filter `trained` selects. The others get no gradients and no moments."""

    def kernels(weights: nnx.State) -> Any:
        return jax.tree.map_with_path(lambda path, _: "kernel" in jax.tree_util.keystr(path), weights)

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate, mask=kernels))
    structure, weights, *frozen = nnx.split(model, trained, ...)

    def loss(weights: Any, frozen: Any, batch: Batch) -> Array:
        model = nnx.merge(structure, weights, *frozen)
        return model.loss(batch.tokens, segment_ids=batch.segment_ids, weights=batch.weights, balance=balance)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Any, moments: Any, frozen: Any, batch: Batch) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(loss)(weights, frozen, batch)
        updates, moments = optimizer.update(gradients, moments, weights)
        return optax.apply_updates(weights, updates), moments, value

    moments = jax.jit(optimizer.init)(weights)
    for i in (progress := trange(steps, desc="Fine-tuning", unit="step")):
        weights, moments, value = step(weights, moments, frozen, next(batches))
        if i % 10 == 0 or i + 1 == steps:
            progress.write(f"step {i}: loss {value:.4f}")
            check_finite(value)
    check_finite(jax.jit(loss)(weights, frozen, next(batches)))  # a step's loss is from before its update
    nnx.update(model, weights)


def check_finite(loss: Array) -> None:
    if not math.isfinite(loss):
        raise SystemExit("The loss is not finite, so nothing was saved. Try a lower --learning-rate.")


def chat_documents(paths: Sequence[Path], tokenizer: PreTrainedTokenizerBase, length: int) -> list[Document]:
    if not tokenizer.chat_template:
        raise BadData("the tokenizer has no chat template. Name one that has with --tokenizer, or use --text.")
    documents = [each for path in paths for chat in read_transcripts(path) for each in documents_of(chat, tokenizer)]
    kept = [each for each in documents if any(each.counted[1:length])]
    longest = max(documents, key=lambda each: len(each.tokens))
    advice = f"The longest is {longest.where}, which needs --length {len(longest.tokens)}."
    if not kept:
        raise BadData(f"no answer starts within {length} tokens of its transcript. {advice}")
    if cut := {each.where for each in documents if len(each.tokens) > length}:
        print(f"Cutting {len(cut):,} of the transcripts at {length} tokens. {advice}")
    total, counted = (sum(len(each.tokens[:length]) for each in kept), sum(sum(each.counted[:length]) for each in kept))
    print(f"The loss is on the assistant's {counted:,} of {total:,} tokens.")
    return kept


def text_tokens(paths: Sequence[Path] | None, tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    texts = list(map(read_text, paths) if paths else topics.values())
    if not any(map(str.strip, texts)):
        raise BadData("the files of --text are empty.")
    return tokenizer(texts, verbose=False).input_ids


def at_least(minimum: int, kind: Callable[[str], Any] = int) -> Callable[[str], Any]:
    @functools.wraps(kind, updated=())  # argparse's messages use its name
    def parse(text: str) -> Any:
        if not minimum <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return kind(text)

    return parse


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint's folder, or its id on the Hugging Face hub")
    parser.add_argument("out", help="the folder to save to")
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--text", type=Path, nargs="+", metavar="FILE", help="UTF-8 documents (default: Python's help)")
    data.add_argument("--chat", type=Path, nargs="+", metavar="FILE", help="chat transcripts in JSON Lines")
    parser.add_argument(
        "--lora", type=at_least(1), nargs="?", const=16, metavar="RANK", help="train only adapters (default rank: 16)"
    )
    parser.add_argument("--tokenizer", help="a folder or hub id whose tokenizer and chat template replace the model's")
    parser.add_argument("--steps", type=at_least(0), default=100)
    parser.add_argument("--batch", type=at_least(1), default=4, help="rows a step")
    parser.add_argument("--length", type=at_least(2), default=512, help="tokens a row")
    parser.add_argument("--learning-rate", type=at_least(0, float), help="(default: 5e-5, or 5e-4 with --lora)")
    parser.add_argument(
        "--balance",
        type=at_least(0, float),
        help="the weight of the routers' load-balancing loss (default: the config's router_aux_loss_coef, or 0)",
    )
    return parser


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_args()
    try:
        tokenizer = open_tokenizer(Arguments("tokenizer"), arguments.tokenizer or arguments.model, None)
        chats = chat_documents(arguments.chat, tokenizer, arguments.length) if arguments.chat else None
        tokens = [each.tokens for each in chats] if chats else text_tokens(arguments.text, tokenizer)
        # Small updates need float32 weights. Frozen ones can stay as the checkpoint has them.
        held = None if arguments.lora else jnp.float32
        model = models.load(arguments.model, param_dtype=held, dtype=jnp.bfloat16, remat=True)
        checked_target(model, arguments.out)  # now, so that no training is lost
    except (BadData, OSError, ValueError) as error:
        parser.error(str(error))

    if chats:
        batches = whole_documents(chats, arguments.batch, arguments.length)
    else:
        end = tokenizer.eos_token_id if arguments.tokenizer else model.config.get("eos_token_id")
        tokens = [[*each, *jax.tree.leaves(end)[:1]] for each in tokens]  # a config has an id, a list, or none
        batches = windows(tokens, arguments.batch, arguments.length)

    trained: list[Any] = [nnx.LoRAParam if arguments.lora else nnx.Param]
    if max(max(each, default=0) for each in tokens) >= model.vocabulary:
        print(f"Growing the vocabulary from {model.vocabulary:,} to {len(tokenizer):,} tokens.")
        model.resize_vocabulary(len(tokenizer))
        trained.append(nnx.PathContains("embedding"))
        nnx.update(model, jax.tree.map(lambda x: x.astype(jnp.float32), nnx.state(model, trained[-1])))
    if arguments.lora:
        models.add_lora(model, rank=arguments.lora, rngs=nnx.Rngs(0))

    usual_rate = 5e-4 if arguments.lora else 5e-5
    rate = usual_rate if arguments.learning_rate is None else arguments.learning_rate
    balance = (model.config.get("router_aux_loss_coef") or 0) if arguments.balance is None else arguments.balance
    train(model, nnx.Any(*trained), batches, arguments.steps, rate, balance)
    models.merge_lora(model)
    models.save(model, arguments.out)
    if arguments.tokenizer:
        for name in "added_tokens.json", "special_tokens_map.json":  # the old tokenizer's would overrule the new one
            Path(arguments.out, name).expanduser().unlink(missing_ok=True)
        tokenizer.save_pretrained(Path(arguments.out).expanduser())
    prompt = '"Hello" --chat' if chats else '"The for statement"'
    print(f"Saved. Try it: python -m jax_ssm generate {arguments.out} {prompt}")


if __name__ == "__main__":
    main()
