"""`python -m jax_ssm generate`."""

import argparse
import sys
import time
from collections.abc import Iterator

import jax
from transformers import PreTrainedTokenizerBase

from jax_ssm._command import checkpoint
from jax_ssm._core.checks import Arguments
from jax_ssm.models import CausalLM, generate
from jax_ssm.models._generate import engine_for, fail_not_finite
from jax_ssm.serving import Sampling
from jax_ssm.serving._text import Decoder, Encoder

Pieces = Iterator[tuple[int, str]]  # each a number of tokens, and the text that they add


def run(arguments: argparse.Namespace) -> None:
    """Streams the new text to standard output, in UTF-8. All else goes to standard error."""
    check = Arguments("generate")
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    checkpoint.keep_compiled_programs()
    sampling = Sampling(
        max_new_tokens=arguments.max_new_tokens,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        seed=arguments.seed,
    )
    tokenizer = checkpoint.named_tokenizer(check, arguments)
    text = [{"role": "user", "content": arguments.prompt}] if arguments.chat else arguments.prompt
    prompt = Encoder(tokenizer).encode(check, text)
    model = checkpoint.named_model(arguments)
    if arguments.num_beams == 1:
        pieces = _stream(model, tokenizer, prompt, sampling, arguments.max_new_tokens)
    else:
        pieces = _search(check, model, tokenizer, prompt, arguments)

    start, arrivals = time.perf_counter(), []
    for count, piece in pieces:
        arrivals.append((count, time.perf_counter() - start))
        print(piece, end="", flush=True)
    print(flush=True)
    print(_speed(arrivals), file=sys.stderr)


def _stream(
    model: CausalLM, tokenizer: PreTrainedTokenizerBase, prompt: list[int], sampling: Sampling, count: int
) -> Pieces:
    engine = engine_for(model, [prompt], count, tokenizer=tokenizer)
    engine.submit(prompt, sampling)
    while engine.busy:
        for output in engine.step():
            if output.finish_reason == "error":
                fail_not_finite(model, "the prompt")
            yield len(output.tokens), output.text


def _search(
    check: Arguments,
    model: CausalLM,
    tokenizer: PreTrainedTokenizerBase,
    prompt: list[int],
    arguments: argparse.Namespace,
) -> Pieces:
    (answer,) = generate(
        model,
        [prompt],
        max_new_tokens=arguments.max_new_tokens,
        temperature=arguments.temperature,
        num_beams=arguments.num_beams,
        eos_id=[end for end in (*model.source.end_tokens(check), tokenizer.eos_token_id) if end is not None],
        key=jax.random.key(arguments.seed),
    )
    stream = Decoder(tokenizer).stream(prompt)
    yield len(answer), "".join(map(stream.add, answer)) + stream.finish()


def _speed(arrivals: list[tuple[int, float]]) -> str:
    """`arrivals` has each piece's number of tokens, and its seconds since the start."""
    count, (first_count, first), total = sum(tokens for tokens, _ in arrivals), arrivals[0], arrivals[-1][1]
    if count == first_count:
        return f"{count} tokens in {total:.1f} s with compilation, {count and count / total:.1f} tokens per second"
    rate = (count - first_count) / (total - first)
    return f"{count} tokens, {rate:.1f} tokens per second after the first, which took {first:.1f} s"
