"""Times the serving engine on random bfloat16 weights, in wall time: `python -m benchmarks.serving WORK`.

All requests arrive at once, so the time to the first token includes the wait in the queue. Where one output brings
several tokens, they share the time since the last output. The floor is that of the layers' matrix products alone.
"""

import argparse
import dataclasses
import functools
import importlib.metadata
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.harness import random_parameters
from benchmarks.harness.ceilings import Ceilings
from benchmarks.harness.kernel_times import by_kind, kernel_times
from benchmarks.harness.results import RECORDED, Results
from benchmarks.harness.timing import on_gpu
from benchmarks.model import CONFIGS, MATRICES, abstract
from jax_ssm import models
from jax_ssm.models._generate import engine_for
from jax_ssm.serving import Engine, Sampling

_SIZES = ("max_requests", "max_length", "cache_tokens", "step_tokens")
_SEEDS = np.random.default_rng(0)
_PROFILED_STEPS = 8
MANY_MODEL, MANY_COUNTS = "qwen3.5-9b", {"requests": 1000, "input": 1024, "output": 128}


def random_model(name: str) -> models.CausalLM:
    shapes = abstract(json.dumps(CONFIGS[name]), "cuda" if on_gpu() else None)
    return jax.tree.unflatten(jax.tree.structure(shapes), random_parameters(shapes))


def random_prompts(vocabulary: int, lengths: Sequence[int]) -> list[list[int]]:
    """Each call gives new ones, so that the prefix cache has none of them."""
    return [_SEEDS.integers(vocabulary, size=length).tolist() for length in lengths]


def serve(engine: Engine, prompts: Sequence[list[int]], count: int) -> dict[str, Any]:
    """The figures of one run, in which each prompt gets `count` tokens."""
    sampling, started = Sampling(max_new_tokens=count, eos_id=()), time.perf_counter()
    for prompt in prompts:
        engine.submit(prompt, sampling)
    first: list[float] = []
    between: list[float] = []
    last: dict[int, float] = {}
    while engine.busy:
        outputs, now = engine.step(), time.perf_counter()
        for output in outputs:
            if output.finish_reason not in (None, "length"):
                raise RuntimeError(f"a request ended with {output.finish_reason!r}")
            if output.id in last:
                between += [(now - last[output.id]) / len(output.tokens)] * len(output.tokens)
            else:
                first.append(now - started)
            last[output.id] = now
    figures = rate(time.perf_counter() - started, sum(map(len, prompts)) + count * len(prompts))
    return figures | {"latencies_ms": latencies(first, between)}


def rate(seconds: float, tokens: int) -> dict[str, Any]:
    return {"us": round(1e6 * seconds, 2), "tokens_per_second": round(tokens / seconds)}


def latencies(first: Sequence[float], between: Sequence[float]) -> dict[str, float]:
    """From seconds to milliseconds."""
    return {
        f"{name}, {label}": round(1e3 * float(np.percentile(seconds, percent)), 2)
        for name, seconds in {"to the first token": first, "between tokens": between}.items()
        for label, percent in {"median": 50, "99th percentile": 99}.items()
        if seconds
    }


def record(out: Path, name: str, figures: dict[str, Any], operations: int, least_bytes: int = 0) -> None:
    """Prints a row, and adds it to the results. Figures from another card are dropped."""
    print(name, json.dumps(figures), flush=True)
    results, card = Results.read(out), jax.devices()[0].device_kind
    if results.card != card:
        results = Results(card, dataclasses.asdict(Ceilings.measure()))
    row = results.row(name)
    row["floor_us"] = round(Ceilings(**results.ceilings).floor_us(least_bytes, operations), 2)
    row["times"]["cuda"] = figures | {"version": f"JAX {importlib.metadata.version('jax')}"}
    results.write(out)


def record_many(arguments: argparse.Namespace, way: str, figures: dict[str, Any]) -> None:
    name = f"serving/{arguments.model},{arguments.requests},{arguments.input},{arguments.output}/{way}"
    tokens = arguments.requests * (arguments.input + arguments.output)
    record(arguments.out, name, figures, 2 * tokens * MATRICES[arguments.model])


def many(arguments: argparse.Namespace) -> None:
    """Many requests of one size. The rate counts the prompts' tokens and the answers'."""
    model, lengths = random_model(arguments.model), [arguments.input] * arguments.requests
    engine = ready_engine(model, arguments)
    figures = serve(engine, random_prompts(model.vocabulary, lengths), arguments.output)
    print(engine.stats())
    record_many(arguments, "engine", figures)
    if arguments.kernels:
        _profile(engine, random_prompts(model.vocabulary, lengths), arguments.output)


def uneven(arguments: argparse.Namespace) -> None:
    """One long prompt among short ones, each for one token, through an engine and through `generate`."""
    model, lengths = random_model(arguments.model), [arguments.long] + [arguments.input] * (arguments.requests - 1)
    prompts = functools.partial(random_prompts, model.vocabulary, lengths)
    name, operations = f"serving/{arguments.model},uneven,{len(lengths)}", 2 * sum(lengths) * MATRICES[arguments.model]

    engine = ready_engine(model, arguments)
    record(arguments.out, f"{name}/engine", _median(lambda: serve(engine, prompts(), 1)), operations)
    engine.release()
    figures = _median(lambda: rate(_time_generate(model, prompts(), 1), sum(lengths) + len(lengths)))
    record(arguments.out, f"{name}/generate", figures, operations)


def token(arguments: argparse.Namespace) -> None:
    """One more token for each prompt, on the engine of `generate`, with the host's work.

    The time runs from the first decoded tokens to the last. The floor is that of reading the weights.
    """
    model, rows, count = random_model(arguments.model), arguments.requests, arguments.output
    prompts = random_prompts(model.vocabulary, [arguments.input] * rows)

    def figures() -> dict[str, Any]:
        engine, tokens, marks = engine_for(model, prompts, count), 0, []
        for prompt in prompts:
            engine.submit(prompt, Sampling(max_new_tokens=count, eos_id=()))
        while engine.busy:
            tokens += sum(len(output.tokens) for output in engine.step())
            if tokens > rows:
                marks.append((time.perf_counter(), tokens))
        (started, first), (ended, last) = marks[0], marks[-1]
        if first == last or last != rows * count:
            raise RuntimeError("too few tokens to time: a request ended early, or --output is too small")
        return rate((ended - started) * rows / (last - first), rows)

    name, matrices = f"serving/{arguments.model},{rows}/token", MATRICES[arguments.model]
    record(arguments.out, name, _median(figures), 2 * rows * matrices, 2 * matrices)


def ready_engine(model: models.CausalLM, arguments: argparse.Namespace, tokenizer: Any = None) -> Engine:
    started = time.perf_counter()
    engine = Engine(model, tokenizer=tokenizer, **{name: getattr(arguments, name) for name in _SIZES})
    engine.warm_up()
    print(f"ready in {time.perf_counter() - started:.1f} s, for {engine.max_requests} requests at once", flush=True)
    return engine


def _time_generate(model: models.CausalLM, prompts: list[list[int]], count: int) -> float:
    started = time.perf_counter()
    models.generate(model, prompts, max_new_tokens=count, eos_id=())
    return time.perf_counter() - started


def _median(run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Of three runs, after one that compiles."""
    run()
    return sorted((run() for _ in range(3)), key=lambda figures: figures["us"])[1]


def _profile(engine: Engine, prompts: list[list[int]], count: int) -> None:
    """Prints the time of a step, and of its kernels, once the first requests have ended."""

    def steps() -> None:
        for _ in range(_PROFILED_STEPS):
            engine.step()
        jax.block_until_ready(engine._loop.runner.carry)  # for the step that is still running

    for prompt in prompts:
        engine.submit(prompt, Sampling(max_new_tokens=count, eos_id=()))
    while not any(output.finish_reason for output in engine.step()):
        pass
    steps()
    started = time.perf_counter()
    steps()
    print(f"a step takes {1e6 * (time.perf_counter() - started) / _PROFILED_STEPS:.0f} us; {engine.stats()}")
    times = {name: us / _PROFILED_STEPS for name, us in kernel_times(steps).items()} if on_gpu() else {}
    print(f"its kernels take {sum(times.values()):.0f} us: {by_kind(times)}")
    for name in sorted(times, key=lambda name: -times[name])[:30]:
        print(f"    {times[name]:9.1f} {name}")


def add_options(parser: argparse.ArgumentParser, model: str, counts: dict[str, int], *, engine: bool) -> None:
    parser.add_argument("--model", choices=CONFIGS, default=model, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=RECORDED, help="the folder for timings.json")
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help="default: %(default)s")
    for name in _SIZES if engine else ():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help="as for Engine")


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    arguments = parser.parse_args(argv)
    if not on_gpu() and arguments.out == RECORDED:
        parser.error("JAX sees no GPU, and the recorded results are a GPU's; pass --out to time this machine")
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    works = parser.add_subparsers(required=True)
    for work, model, counts in (
        (many, MANY_MODEL, MANY_COUNTS),
        (uneven, "granite-4.0-h-micro", {"requests": 32, "input": 100, "long": 8000}),
        (token, "mamba2-2.7b", {"requests": 1, "input": 264, "output": 241}),
    ):
        own = works.add_parser(work.__name__, help=work.__doc__)
        own.set_defaults(work=work)
        add_options(own, model, counts, engine=work is not token)
        if work is many:
            own.add_argument("--kernels", action="store_true", help="then profile a few steps under full load")
    arguments = parse(parser, argv)
    arguments.work(arguments)


if __name__ == "__main__":
    main()
