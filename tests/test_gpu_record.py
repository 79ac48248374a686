"""A release needs a record that its very kernels have passed the GPU suite."""

import json
import sys

import pytest

from tools import gpu_tests


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """The one file in the ffi/ of a checkout."""
    monkeypatch.setattr(gpu_tests, "ROOT", tmp_path)
    (tmp_path / "ffi").mkdir()
    (tmp_path / "ffi" / "kernel.cu").write_text("tested")
    return tmp_path / "ffi" / "kernel.cu"


@pytest.fixture
def check(kernel, tmp_path, monkeypatch):
    """Checks a record of the kernel's first text, with some outcomes changed."""
    record, path = {"card": "NVIDIA H100", "ffi_sha256": gpu_tests.digest_of_kernels()}, tmp_path / "record.json"
    monkeypatch.setattr(sys, "argv", ["gpu_tests.py", "--check", "--out", str(path)])

    def check(**outcomes):
        path.write_text(json.dumps(record | {"passes": {name: {"ok": True} for name in gpu_tests.PASSES} | outcomes}))
        gpu_tests.main()

    return check


def test_a_record_holds_until_a_kernel_changes(check, kernel, capsys):
    check()
    assert "have passed" in capsys.readouterr().out
    kernel.write_text("edited")
    with pytest.raises(SystemExit, match="ffi/ has changed"):
        check()


@pytest.mark.parametrize("outcome", [{"ok": False}, None], ids=["failed", "unfinished"])
def test_every_pass_must_have_succeeded(check, outcome):
    with pytest.raises(SystemExit, match="no success for these passes: large"):
        check(large=outcome)


def test_repeating_a_pass_keeps_the_others_only_for_the_same_kernels(tmp_path):
    path, record, passes = tmp_path / "record.json", {"card": "H100", "ffi_sha256": "a"}, {"large": {"ok": True}}
    assert gpu_tests.earlier_outcomes(path, record) == {}
    path.write_text(json.dumps(record | {"passes": passes}))
    assert gpu_tests.earlier_outcomes(path, record) == passes
    assert gpu_tests.earlier_outcomes(path, record | {"ffi_sha256": "b"}) == {}
