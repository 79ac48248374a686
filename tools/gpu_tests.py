"""Builds the kernels, runs the suite on this machine's GPU, and records the outcome. Other arguments go to pytest."""

import argparse
import hashlib
import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
# CI runs the rest, which does not depend on the card.
PASSES = {
    "default": ["-m", "(kernels or gpu or anywhere) and not large", "--programs", "40"],
    "large": ["-m", "large"],
}


def digest_of_kernels() -> str:
    """SHA-256 over the names and contents of the files in ffi/."""
    digest = hashlib.sha256()
    for path in sorted(path for path in (ROOT / "ffi").rglob("*") if path.is_file()):
        digest.update(f"{path.relative_to(ROOT).as_posix()}\0".encode() + path.read_bytes() + b"\0")
    return digest.hexdigest()


def check_record(path: Path) -> None:
    """Exits with the reason unless the record at `path` shows that today's ffi/ has passed every pass."""
    fix = "Run tools/gpu_tests.py on a GPU, and commit its record."
    if not path.exists():
        sys.exit(f"There is no record at {path}. {fix}")
    record = json.loads(path.read_text("utf-8"))
    if record["ffi_sha256"] != digest_of_kernels():
        sys.exit(f"ffi/ has changed since {path.name} was written. {fix}")
    if lacking := [name for name in PASSES if not (record["passes"].get(name) or {}).get("ok")]:
        sys.exit(f"{path.name} has no success for these passes: {', '.join(lacking)}. {fix}")
    print(f"The kernels in ffi/ have passed the GPU suite on an {record['card']}.")


def earlier_outcomes(path: Path, record: dict[str, Any]) -> dict[str, Any]:
    """The passes recorded at `path`, if they ran with the same kernels, machine and arguments as `record` describes."""
    earlier = json.loads(path.read_text("utf-8")) if path.exists() else {}
    return earlier["passes"] if earlier.items() >= record.items() else {}


def describe_machine() -> dict[str, Any]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    card, driver = subprocess.check_output(query, text=True).splitlines()[0].rsplit(", ", 1)
    packages = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")}
    return {"card": card, "versions": {"driver": driver, "python": platform.python_version(), **packages}}


def run_pass(name: str, workers: int, pytest_arguments: list[str]) -> dict[str, Any]:
    """Runs one of PASSES. The large cases each need most of the card's memory, so they run in one process."""
    # Compiling is most of the suite's time, and a product that goes to cuBLAS needs none.
    flags = f"--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false {os.environ.get('XLA_FLAGS', '')}"
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_FLAGS": flags, "OMP_NUM_THREADS": "1"}
    selection = [*PASSES[name], *([] if name == "large" else ["-n", str(workers), "--dist", "worksteal"])]
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        command = [sys.executable, "-m", "pytest", "-q", "--require-gpu", f"--junitxml={report}", *selection]
        status = subprocess.call([*command, *pytest_arguments], cwd=ROOT, env=environment)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failed = [case for case in cases if case.find("failure") is not None or case.find("error") is not None]
    skipped = sum(case.find("skipped") is not None for case in cases)
    nothing_selected = 5
    return {
        "ok": status == 0 or (status == nothing_selected and name == "large"),
        "passed": len(cases) - len(failed) - skipped,
        "skipped": skipped,
        "failed": [f"{case.get('classname')}.{case.get('name')}" for case in failed],
        "seconds": round(time.monotonic() - started),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks" / "results" / "gpu-tests.json")
    parser.add_argument("--check", action="store_true", help="run nothing; fail unless the record covers ffi/")
    parser.add_argument("--no-build", action="store_true", help="test the kernels that are already built")
    parser.add_argument("--passes", default=",".join(PASSES), help="which to run, or to repeat (default: all)")
    parser.add_argument("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    arguments, pytest_arguments = parser.parse_known_args()
    if arguments.check:
        return check_record(arguments.out)
    passes = arguments.passes.split(",")
    if not set(passes) <= set(PASSES):
        parser.error(f"--passes takes some of {','.join(PASSES)}")
    if not shutil.which("nvidia-smi"):
        parser.error("this machine has no NVIDIA driver; `pytest --emulate` tests the kernels without one")
    if not arguments.no_build and subprocess.call([sys.executable, ROOT / "tools" / "build.py"]):
        sys.exit("the build failed")

    record = describe_machine() | {"ffi_sha256": digest_of_kernels(), "pytest_arguments": pytest_arguments}
    outcomes = earlier_outcomes(arguments.out, record)
    outcomes.update(dict.fromkeys(passes))  # null until a pass has ended
    record["passes"] = outcomes
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for name in passes:
        outcomes[name] = run_pass(name, arguments.workers, pytest_arguments)
        arguments.out.write_text(json.dumps(record, indent=2) + "\n")
    for name, outcome in outcomes.items():
        print(name, outcome and outcome | {"failed": len(outcome["failed"])})
    sys.exit(not all(outcomes[name]["ok"] for name in passes))


if __name__ == "__main__":
    main()
