"""`python -m jax_ssm generate`."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from jax_ssm._command import text
from jax_ssm._core.checks import Arguments
from jax_ssm.models import load
from jax_ssm.models._generate import check_prompts, new_tokens


def run(arguments: argparse.Namespace) -> None:
    """Streams the new text to standard output, in UTF-8. All else goes to standard error."""
    check = Arguments("generate")
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    _keep_compiled_programs()
    source = (arguments.tokenizer, None) if arguments.tokenizer else (arguments.model, arguments.revision)
    tokenizer = text.open_tokenizer(check, *source)
    prompt = text.encode_prompt(check, tokenizer, arguments.prompt, arguments.chat)
    model = load(
        arguments.model,
        revision=arguments.revision,
        param_dtype=arguments.dtype,
        implementation=arguments.implementation,
    )
    # A chat model's config often keeps the base model's end token, while its tokenizer has the one that ends a turn.
    ends = [end for end in (*model.source.end_tokens(check), tokenizer.eos_token_id) if end is not None]
    times = [time.perf_counter()]

    def answer() -> Iterator[int]:
        for _, token in new_tokens(
            model,
            check_prompts(model, [prompt]),
            max_new_tokens=arguments.max_new_tokens,
            temperature=arguments.temperature,
            top_k=arguments.top_k,
            top_p=arguments.top_p,
            num_beams=arguments.num_beams,
            eos_id=ends,
            key=jax.random.key(arguments.seed),
        ):
            times.append(time.perf_counter())
            yield token

    for piece in text.stream_text(tokenizer, prompt, answer()):
        print(piece, end="", flush=True)
    print(flush=True)
    print(_speed(times, streamed=arguments.num_beams == 1), file=sys.stderr)


def _keep_compiled_programs() -> None:
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "jax_ssm"))


def _speed(times: list[float], streamed: bool) -> str:
    """`times` has the start, and then each token's arrival."""
    count, total = len(times) - 1, times[-1] - times[0]
    if not streamed or count < 2:
        return f"{count} tokens in {total:.1f} s with compilation, {count and count / total:.1f} tokens per second"
    rate = (count - 1) / (times[-1] - times[1])
    return f"{count} tokens, {rate:.1f} tokens per second after the first, which took {times[1] - times[0]:.1f} s"
