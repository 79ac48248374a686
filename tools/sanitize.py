"""Runs tests under compute-sanitizer, which watches only our kernels. Other arguments go to pytest."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def sanitize(tool: str, pytest_arguments: list[str]) -> int:
    """The exit status, which is 0 if the tests pass and `tool` finds nothing."""
    environment = os.environ | {
        "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",  # a pooled allocator hides overruns
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_enable_command_buffer= --xla_gpu_autotune_level=0",
    }
    command = [
        *("compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "10"),
        *("--kernel-name", "kns=jax_ssm"),  # the namespace, as part of each mangled name
        # racecheck faults on these kernels of cuBLAS unless it instruments them too
        *(("--kernel-name", "kns=nvjet") if tool == "racecheck" else ()),
        *("--report-api-errors", "no"),  # XLA probes the driver with calls that fail
        *("--target-processes", "application-only"),  # it often crashes when it follows child processes
        *(sys.executable, "-m", "pytest", "-q", "--require-gpu", "-m", "kernels and not large", *pytest_arguments),
    ]
    return subprocess.call(command, cwd=ROOT, env=environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tools", default="memcheck,racecheck", help="of compute-sanitizer (default: %(default)s)")
    parser.add_argument("-n", "--numprocesses", help=argparse.SUPPRESS)
    arguments, pytest_arguments = parser.parse_known_args()
    if arguments.numprocesses:
        parser.error("the sanitizer would not watch pytest's workers; leave out -n")
    if not shutil.which("compute-sanitizer"):
        parser.error("compute-sanitizer, from the CUDA toolkit, is not on the PATH")
    statuses = {tool: sanitize(tool, pytest_arguments) for tool in arguments.tools.split(",")}
    for tool, status in statuses.items():
        print(f"{tool}: FAILED with status {status}" if status else f"{tool}: clean")
    sys.exit(any(statuses.values()))


if __name__ == "__main__":
    main()
