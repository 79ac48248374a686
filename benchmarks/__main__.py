"""Times the ops: the sum of one call's kernel times, after a flush of L2, as the median of several calls."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.discovery import find_rows
from benchmarks.harness.results import RECORDED
from benchmarks.harness.sweep import time_all
from benchmarks.harness.timing import Runner, compile_row, on_gpu


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("filters", nargs="*", help="starts of rows' names, as in: conv ssd/8,4096 'ssd/*/step'")
    parser.add_argument("--implementations", help="such as cuda,xla (default: all that a row has)")
    parser.add_argument("--out", type=Path, default=RECORDED, help="the folder for timings.json")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--list", action="store_true", help="only print the rows")
    parser.add_argument("--run", type=int, metavar="TIMES", help="only run each row, for a profiler such as ncu")
    arguments = parser.parse_args(argv)
    if arguments.repeats < 1 or (arguments.run is not None and arguments.run < 1):
        parser.error("--repeats and --run take a positive count")

    rows, broken = find_rows(arguments.filters)
    wanted = arguments.implementations and arguments.implementations.split(",")
    jobs = [(row, name) for row in rows for name in row.calls if not wanted or name in wanted]
    if not jobs:
        parser.error("no row matches; --list alone prints them all")

    failures = len(broken)
    if arguments.list:
        print("\n".join(f"{row.name} {name}" for row, name in jobs))
    elif arguments.run:
        for row, name in jobs:
            Runner(row, compile_row(row, name))(arguments.run)
    elif not on_gpu() and arguments.out == RECORDED:
        parser.error("JAX sees no GPU, and the recorded results are a GPU's; pass --out to time this machine")
    else:
        failures += time_all(jobs, arguments.out, arguments.repeats)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
