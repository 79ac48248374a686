"""The distributed example, as two real processes on loopback."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

from tests.support.meshes import cpu_mesh

ROOT = Path(__file__).parents[2]
TINY = ["--width=32", "--layers=2", "--batch=2", "--length=16", "--dtype=float32"]
PATIENCE = 600  # seconds


@contextlib.contextmanager
def two_processes(folder, log):
    """Starts the example on 2 × 4 devices, and kills it at the end."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")} | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_NUMPY_DTYPE_PROMOTION": "standard",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COORDINATOR_BIND_ADDRESS": address,
    }
    command = [sys.executable, ROOT / "examples/train_distributed.py", ROOT / "LICENSE", folder, *TINY]
    command += ["--save-every=2", "--mesh", "2", "2", "2", f"--coordinator={address}", "--processes=2"]
    with log.open("a") as out, contextlib.ExitStack() as stack:
        processes = []
        for i in range(2):
            process = subprocess.Popen([*command, f"--process-id={i}"], env=environment, stdout=out, stderr=out)
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def losses_in(text):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)\n", text)}


def last_checkpoint(folder):
    return max(int(path.name) for path in folder.iterdir() if path.name.isdigit())


@jax.numpy_dtype_promotion("standard")  # Optax's Adam does not run under "strict"
def test_a_run_goes_on_across_meshes_and_a_kill_as_if_never_stopped(tmp_path, capsys):
    pytest.importorskip("orbax.checkpoint")
    from examples import train_distributed as example

    def one_process(folder, steps):
        arguments = example.parse_arguments([str(ROOT / "LICENSE"), str(folder), *TINY, f"--steps={steps}"])
        with example.open_checkpoints(folder) as manager, jax.set_mesh(cpu_mesh("explicit", data=1, tensor=1, time=1)):
            example.train(arguments, manager)
        return losses_in(capsys.readouterr().out)

    folder, log, deadline = tmp_path / "interrupted", tmp_path / "log", time.monotonic() + PATIENCE
    first = one_process(folder, 2)
    with two_processes(folder, log) as processes:
        while last_checkpoint(folder) == 2:
            assert time.monotonic() < deadline, log.read_text()
            assert all(process.poll() is None for process in processes), log.read_text()
            time.sleep(0.05)
    second, saved = losses_in(log.read_text()), last_checkpoint(folder)
    steps = max(second) + 3
    third = one_process(folder, steps)

    assert (min(second), min(third)) == (3, saved + 1)
    whole = one_process(tmp_path / "whole", steps)
    assert whole[steps] < whole[1]
    for part in (first, second, third):
        assert part == pytest.approx({step: whole[step] for step in part}, rel=1e-5)


def spoil_a_weight(model, *_):
    model.norm.scale[...] *= float("nan")
    return 1.0


@pytest.mark.parametrize("step", [lambda *_: float("nan"), spoil_a_weight], ids=["loss", "update"])
def test_a_step_that_is_not_finite_is_never_saved(tmp_path, monkeypatch, step):
    pytest.importorskip("orbax.checkpoint")
    from examples import train_distributed as example

    monkeypatch.setattr(example, "train_step", step)
    arguments = example.parse_arguments([str(ROOT / "LICENSE"), str(tmp_path), *TINY, "--steps=1"])
    with example.open_checkpoints(tmp_path) as manager, jax.set_mesh(cpu_mesh("explicit", data=1, tensor=1, time=1)):
        with pytest.raises(SystemExit, match="step 1 is not finite"):
            example.train(arguments, manager)
        assert manager.latest_step() is None
