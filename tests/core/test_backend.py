"""Which implementation serves a call, and what the user is told."""

import functools
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jax_ssm._command import info
from jax_ssm._core import backend, extension
from tests.core import toy

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def host(monkeypatch):
    """Pretends that this host has the kernels, one card and a driver, which a test may then change."""
    host = SimpleNamespace(compute_capability="9.0", device_kind="Card", driver=(13, 0), built=[80, 90])
    kernels = SimpleNamespace(
        architectures=lambda: host.built, compiler_version=lambda: (13, 2), driver_version=lambda: host.driver
    )
    monkeypatch.setattr(extension, "KERNELS", kernels)
    monkeypatch.setattr(backend, "gpus", lambda: [host])
    return host


def uses_kernels(platform, dtype=np.float32, **options):
    toy.launches.clear()
    operands = [x.astype(dtype) for x in toy.operands()]
    jax.jit(functools.partial(toy.gate, **options)).trace(*operands).lower(lowering_platforms=(platform,))
    return bool(toy.launches)


@pytest.mark.parametrize(
    ("platform", "choice", "expected"),
    [("cuda", None, True), ("cuda", "cuda", True), ("cuda", "xla", False), ("cpu", None, False), ("cpu", "xla", False)],
)
def test_the_choice_is_silent_when_nothing_is_in_the_way(host, platform, choice, expected):
    assert uses_kernels(platform, implementation=choice) == expected


def test_without_a_gpu_in_sight_a_capable_one_is_assumed(host, monkeypatch):
    host.driver = (0, 0)
    monkeypatch.setattr(backend, "gpus", list)
    assert uses_kernels("cuda", implementation=None)


def assert_refused(reason, error, **options):
    with pytest.warns(RuntimeWarning, match=f"^gate: the slower XLA .* because {reason}") as caught:
        assert not uses_kernels("cuda", implementation=None, **options)
    assert len(caught) == 1
    with pytest.raises(error, match=f'^gate: implementation="cuda" cannot serve this call, because {reason}'):
        uses_kernels("cuda", implementation="cuda", **options)
    assert not uses_kernels("cuda", implementation="xla", **options)
    assert not uses_kernels("cpu", implementation=None, **options)


def test_an_old_card(host):
    host.compute_capability = "7.5"
    assert_refused("Card has compute capability 7.5", RuntimeError)


def test_an_old_driver(host):
    host.driver = (12, 8)
    assert_refused("the NVIDIA driver supports CUDA 12 and the kernels need CUDA 13", RuntimeError)


@pytest.mark.parametrize(
    ("card", "built", "driver"),
    [
        ("8.9", [80, 90], (13, 0)),
        ("10.3", [80, 90, 100], (13, 0)),
        ("12.0", [120], (13, 0)),
        ("12.0", [80, 90], (13, 2)),
        ("12.0", [80, 90], (13, 10)),
        ("12.0", [80, 90], (14, 0)),
    ],
)
def test_a_card_has_machine_code_or_a_driver_that_loads_the_ptx(host, card, built, driver):
    host.compute_capability, host.built, host.driver = card, built, driver
    assert uses_kernels("cuda", implementation=None)


@pytest.mark.parametrize(
    ("card", "built"), [("10.0", [80, 90]), ("12.0", [80, 90, 100]), ("12.0", [121]), ("9.0", [80]), ("8.0", [86, 90])]
)
def test_ptx_from_a_compiler_newer_than_the_driver(host, card, built):
    host.compute_capability, host.built, host.driver = card, built, (13, 1)
    fix = f"JAX_SSM_ARCHITECTURES={card.replace('.', '')}"
    assert_refused(f"Card has compute capability {card}, .* PTX from CUDA 13.2, .* CUDA 13.1 .*{fix}", RuntimeError)


@pytest.mark.parametrize("card", ["8.0", "10.0"])
def test_a_build_for_hopper_alone_serves_no_other_card(host, card):
    host.compute_capability, host.built, host.driver = card, [90], (13, 2)
    assert_refused(f"Card has compute capability {card}, .* Hopper alone", RuntimeError)


def test_one_card_that_cannot_load_the_kernels_rules_them_out(host, monkeypatch):
    monkeypatch.setattr(backend, "gpus", lambda: [host, SimpleNamespace(compute_capability="12.0", device_kind="New")])
    assert_refused("New has compute capability 12.0", RuntimeError)


def test_info_gives_the_reason_for_ptx_that_the_driver_refuses(host, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [host])
    assert "XLA, because Card" not in info.report()
    host.compute_capability = "12.0"
    lines = dict(line.split(maxsplit=1) for line in info.report().splitlines())
    assert lines["kernels"] == "built for sm_80, sm_90 with CUDA 13.2; the driver supports CUDA 13.0"
    assert lines["ssd"].startswith("XLA, because Card has compute capability 12.0")


def test_an_install_without_kernels(monkeypatch):
    monkeypatch.setattr(extension, "KERNELS", None)
    monkeypatch.setattr(extension, "ABSENCE", "there are none")
    assert_refused("there are none", RuntimeError)


def test_a_size_past_the_limit(host):
    assert_refused("n is 300", ValueError, obstacle="n is 300")


def test_float64(host):
    with jax.enable_x64(True):
        assert_refused("x is float64", ValueError, dtype=np.float64)


def test_cuda_on_a_cpu(host):
    with pytest.raises(RuntimeError, match=r"^gate: .* not compiled for an NVIDIA GPU"):
        uses_kernels("cpu", implementation="cuda")


def test_an_unknown_implementation():
    with pytest.raises(ValueError, match=r"""^gate: implementation is 'triton'. Use None, "cuda" or "xla"."""):
        uses_kernels("cpu", implementation="triton")


def test_importing_starts_no_backend_and_needs_no_extras():
    program = """
import sys, jax, jax_ssm
assert not {"flax", "safetensors", "tokenizers", "huggingface_hub", "torch"} & sys.modules.keys()
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", program], check=True)
