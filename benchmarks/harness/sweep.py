"""Times many rows, printing and recording each figure as it comes."""

import dataclasses
import importlib.metadata
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from jax.stages import Compiled

from benchmarks.harness.ceilings import Ceilings
from benchmarks.harness.kernel_times import by_kind
from benchmarks.harness.results import Results
from benchmarks.harness.row import Row
from benchmarks.harness.timing import compile_row, measure

Job = tuple[Row, str]  # with an implementation

_KERNELS_SHOWN = 8


def time_all(jobs: Sequence[Job], out: Path, repeats: int) -> int:
    """Returns how many jobs failed. Figures from another card are dropped."""
    card = jax.devices()[0].device_kind
    results = Results.read(out)
    if results.card != card:
        results = Results(card)
    ceilings = Ceilings.measure()
    results.ceilings = dataclasses.asdict(ceilings)
    print(f"{card}: copy {ceilings.terabytes_per_second:.2f} TB/s, matmul {ceilings.teraflops:.0f} TFLOP/s", flush=True)

    failures, at_once = 0, os.cpu_count() or 1
    shared = [job for job in jobs if not job[0].profiled]
    alone = [[job] for job in jobs if job[0].profiled]
    for batch in [shared[first : first + at_once] for first in range(0, len(shared), at_once)] + alone:
        # XLA tunes on the GPU while it compiles, so a whole batch is compiled before any of it is timed.
        with ThreadPoolExecutor(at_once) as pool:
            compiled = [pool.submit(_compile, *job) for job in batch]
        for job, each in zip(batch, compiled, strict=True):
            failures += not _time_one(job, each, repeats, ceilings, results.row(job[0].name))
            results.write(out)
    return failures


def _compile(row: Row, implementation: str) -> tuple[Compiled, float]:
    """Also returns the seconds that it took, without the tracing of the inputs."""
    inputs = jax.eval_shape(row.inputs)
    started = time.perf_counter()
    return compile_row(row, implementation, inputs), time.perf_counter() - started


def _time_one(
    job: Job, compiled: Future[tuple[Compiled, float]], repeats: int, ceilings: Ceilings, record: dict[str, Any]
) -> bool:
    row, implementation = job
    label, version = f"{row.name:52} {implementation:6}", f"JAX {importlib.metadata.version('jax')}"
    try:
        program, seconds = compiled.result()
        figures = measure(row, program, repeats)
        floor = ceilings.floor_us(row.fewest_bytes(implementation), row.operations)
    except Exception as error:
        message = f"{type(error).__name__}: {error}"[:500]
        record["times"][implementation] = {"error": message, "version": version}
        print(label, "FAILED", message, flush=True)
        return False
    record["floor_us"] = round(floor, 2)
    if row.tokens:
        figures["tokens_per_second"] = round(1e6 * row.tokens / figures["us"])
    if row.profiled:
        figures["kinds"] = by_kind(figures["kernels"])
        figures["compile_s"] = round(seconds, 1)
    record["times"][implementation] = figures | {"version": version}
    print(
        f"{label} {figures['us']:9.1f} us {figures['us'] / floor:6.2f}x floor {floor:7.1f}",
        f"  wall {figures['wall_us']:.0f}  scratch {figures['scratch_mib']:.0f} MiB",
        *([f"  {figures['tokens_per_second']} tokens/s"] if row.tokens else []),
        flush=True,
    )
    if row.profiled:
        print(f"    traced and compiled in {seconds:.1f} s", flush=True)
        print("   ", "; ".join(f"{kind} {us / 1e3:.1f} ms" for kind, us in figures["kinds"].items()), flush=True)
    if implementation == "cuda":
        for name, us in sorted(figures["kernels"].items(), key=lambda kernel: -kernel[1])[:_KERNELS_SHOWN]:
            print(f"    {us:9.1f} {name}", flush=True)
    return True
