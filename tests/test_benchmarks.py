"""The benchmarks' machinery, on tiny shapes. Nothing here asserts a speed."""

import sys

import jax.numpy as jnp
import pytest

from benchmarks import __main__ as cli
from benchmarks import conv, delta, mamba3, ssd
from benchmarks.harness import Row, normal, timing, with_training
from benchmarks.harness.discovery import find_rows, matches
from benchmarks.harness.kernel_times import short_name
from benchmarks.harness.results import Results

TINY = (2, 16, 4, 8, 2, 8)


def run(monkeypatch, rows, folder, *arguments):
    monkeypatch.setattr(cli, "find_rows", lambda filters: (rows, []))
    monkeypatch.setattr("benchmarks.harness.results.RECORDED", folder)
    return cli.main(["--out", str(folder), "--repeats", "2", *arguments])


def test_every_family_lists_rows_with_distinct_names():
    rows, broken = find_rows()
    names = [row.name for row in rows]
    assert not broken
    assert len(set(names)) == len(names)
    assert {"ssd/8,4096,80,64,1,128/training", "conv/256,1,5376/step"} <= set(names)


@pytest.mark.parametrize(
    ("start", "expected"),
    [("ssd", True), ("ssd/", True), ("ssd/1,32768", True), ("*/forward", True), ("ssd/1,3", False), ("conv", False)],
)
def test_filters(start, expected):
    assert matches("ssd/1,32768,24/forward", [start]) == expected


@pytest.mark.parametrize(
    "make_rows",
    [
        lambda: [*ssd.sequence_rows(TINY, only_cuda=False), ssd.step_row((2, 1, 4, 8, 2, 8), jnp.bfloat16)],
        lambda: [*conv.sequence_rows(2, 16, 8), conv.step_row(2, 8)],
        lambda: [
            delta.sequence_rows((1, 4, 1, 2, 8, 4), packed=True, only_cuda=False)[0],
            delta.step_row((2, 1, 1, 2, 8, 4)),
        ],
        lambda: [mamba3.sequence_rows((1, 2, 1, 2, 4, 4))[0], mamba3.step_row((1, 1, 1, 1, 4, 4))],
    ],
    ids=["ssd", "conv", "delta", "mamba3"],
)
def test_tiny_rows_are_recorded(monkeypatch, tmp_path, make_rows):
    rows = make_rows()
    assert run(monkeypatch, rows, tmp_path, "--implementations", "xla") == 0
    recorded = Results.read(tmp_path).rows
    assert list(recorded) == [row.name for row in rows]
    assert all(row["times"]["xla"].keys() >= {"us", "scratch_mib", "version"} for row in recorded.values())


def test_a_failure_loses_no_other_row(monkeypatch, tmp_path):
    calls = {"broken": lambda x: x @ x, "xla": lambda x: -x}
    assert run(monkeypatch, [Row("negate/2,3/forward", lambda: {"x": normal(2, 3)}, calls)], tmp_path) == 1
    times = Results.read(tmp_path).rows["negate/2,3/forward"]["times"]
    assert "TypeError" in times["broken"]["error"]
    assert "us" in times["xla"]


def test_fewest_bytes():
    forward, training = with_training(Row("sum", lambda: {"x": normal(10, 4)}, {"xla": lambda x: x.sum(1)}))
    assert forward.fewest_bytes("xla") == 80 + 20
    assert training.fewest_bytes("xla") == 3 * 80 + 2 * 20


def test_the_state_is_donated_and_carried():
    row = Row("count", lambda: {"state": jnp.zeros(4)}, {"xla": lambda state: (state.sum(), state + 1)}, stateful=True)
    runner = timing.Runner(row, timing.compile_row(row, "xla"))
    first = runner.donated["state"]
    runner(3)
    assert first.is_deleted()
    assert runner.donated["state"].tolist() == [3] * 4


def test_the_figure_is_the_median_call(monkeypatch):
    calls = iter([{"a": 9.0, "b": 9.0}, {"a": 1.0, "b": 4.0}, {"a": 2.0, "b": 1.0}])
    monkeypatch.setattr(timing, "on_gpu", lambda: True)
    monkeypatch.setattr(timing, "_larger_than_l2", lambda: jnp.zeros(4))
    monkeypatch.setattr(timing, "kernel_times", lambda run: next(calls))
    row = Row("negate", lambda: {"x": normal(4)}, {"xla": lambda x: -x})
    figures = timing.measure(row, timing.compile_row(row, "xla"), 3)
    assert (figures["us"], figures["kernels"]) == (5, {"a": 1, "b": 4})


@pytest.mark.skipif(sys.platform != "linux", reason="needs libstdc++")
def test_kernel_names():
    assert short_name("_ZN7jax_ssm12_GLOBAL__N_14scanI6__halfLNS_6LayoutE1EEEvNS_6ParamsIT_EE") == "scan<__half, 1>"
    assert short_name("loop_add_fusion") == "loop_add_fusion"
