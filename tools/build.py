"""Compiles the kernels into this checkout, redoing only what has changed. Needs nvcc, cmake, ninja and nanobind."""

import argparse
import fcntl
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def build(architectures: str = "", families: Sequence[str] = ("*",), jobs: int | None = None) -> None:
    """Writes `jax_ssm/_kernels.*.so` for the running interpreter. Exits if the build fails."""
    folder = ROOT / "build" / f"{sys.implementation.cache_tag}-{architectures.replace(',', '-') or 'default'}"
    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_INSTALL_PREFIX": ROOT,
        "Python_EXECUTABLE": sys.executable,
        "JAX_SSM_ARCHITECTURES": architectures,
        "JAX_SSM_FAMILIES": ";".join(families),
    }
    configure = ["cmake", "-S", str(ROOT), "-B", str(folder), "-GNinja", "--log-level=WARNING"]
    steps = [
        [*configure, *(f"-D{name}={value}" for name, value in settings.items())],
        ["cmake", "--build", str(folder), "--parallel", str(jobs or len(os.sched_getaffinity(0)))],
        ["cmake", "--install", str(folder)],
    ]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for step in steps:
            if status := subprocess.call(step, env=os.environ | {"PATH": path, "CMAKE_INSTALL_ALWAYS": "1"}):
                sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="", help="cards to compile for, such as 90a (default: 80,90a and your own)")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="FOLDER", help="the folders of ffi/ to compile")
    parser.add_argument("--jobs", type=int, help="files to compile at once (default: one a core)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.only if not any((ROOT / "ffi").glob(f"{name}/"))]:
        parser.error(f"ffi/ has no folder {unknown[0]!r}")
    build(arguments.arch, arguments.only, arguments.jobs)


if __name__ == "__main__":
    main()
