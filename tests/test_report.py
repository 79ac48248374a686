"""The tables and the plot that are generated from the recorded timings."""

import json
import re
from pathlib import Path

import pytest

from benchmarks import peers, report
from benchmarks.harness.results import RECORDED, Results

ROOT = Path(__file__).parents[1]
STALE = f"above\n{report.BEGIN}\nstale\n{report.END}\nbelow\n"


def record(folder, rows):
    """`rows` maps a name to each implementation's time, or to None for a failure."""

    def entry(us):
        return {"version": "JAX 1"} | ({"error": "failed"} if us is None else {"us": us, "scratch_mib": 3.0})

    rows = {name: {"floor_us": 200.0, "times": {k: entry(us) for k, us in row.items()}} for name, row in rows.items()}
    Results("H100", {"terabytes_per_second": 3.0, "teraflops": 800.0}, rows).write(folder)


def generate(folder, readme=STALE, page=STALE, results=None):
    """The README, the page and the plot afterwards."""
    paths = {name: folder / file for name, file in {"readme": "a.md", "page": "b.md", "plot": "c.svg"}.items()}
    paths["readme"].write_text(readme, "utf-8")
    paths["page"].write_text(page, "utf-8")
    report.main([f"--results={results or folder}", *(f"--{name}={path}" for name, path in paths.items())])
    return [path.read_text("utf-8") for path in paths.values()]


def test_a_peers_best_figure_reaches_the_page_and_the_plot(tmp_path):
    record(tmp_path, {"ssd/8,64/forward": {"cuda": 400, "xla": None}})
    figures = [{"row": "ssd/8,64/forward", "peer": "rival", "version": "2.0", "us": us} for us in (1000, 1200)]
    (tmp_path / "peers.json").write_text(json.dumps(figures))
    peers.main([str(tmp_path / "peers.json"), "--results", str(tmp_path)])

    _, page, plot = generate(tmp_path)
    lines = page.splitlines()
    assert "| 8, 64: forward | **400** | 1000 | 200 | 2.50 | 2.00 | 3 |" in lines
    assert (lines[0], lines[-1]) == ("above", "below")
    assert "stale" not in lines
    assert "1000 µs, rival" in plot


def test_the_readme_gives_each_range_and_counts_the_losses(tmp_path):
    rows = {
        "new/1/step": {"cuda": 100, "rival": 300},
        "attention/1/step": {"cuda": 100, "xla": 2500, "cudnn": 105},
        "attention/2/step": {"cuda": 100, "xla": None, "cudnn": 80},
        "attention/3/step": {"cuda": 100, "cudnn": 99.9},
        "attention/4/step": {"cuda": 100},
        "attention/5/step": {"cuda": None, "cudnn": 1},
        "context/1/forward": {"cuda": 100},
    }
    record(tmp_path, rows)
    readme, _, _ = generate(tmp_path)
    assert [line for line in readme.splitlines() if line.startswith("|")][2:] == [
        "| Cached attention | cuDNN | 0.80 to 1.05 | 2 of 3 |",
        "|  | plain XLA | 25 | 0 of 1 |",
        "| new | rival | 3.00 | 0 of 1 |",
    ]


def test_a_page_without_markers_is_refused_before_anything_is_written(tmp_path, capsys):
    record(tmp_path, {"ssd/8,64/forward": {"cuda": 400}})
    with pytest.raises(SystemExit):
        generate(tmp_path, page="no markers")
    assert "b.md needs the lines" in capsys.readouterr().err
    assert [(tmp_path / name).read_text("utf-8") for name in ("a.md", "b.md")] == [STALE, "no markers"]


def test_the_manual_shows_the_recorded_results(tmp_path):
    def labels(svg):  # the drawing itself varies with matplotlib's version
        return sorted(re.findall(r">([^<]*µs[^<]*)</text>", svg))

    names = "README.md", "docs/performance.md", "docs/performance.svg"
    readme, page, plot = ((ROOT / name).read_text("utf-8") for name in names)
    new_readme, new_page, new_plot = generate(tmp_path, readme, page, RECORDED)
    assert labels(new_plot)
    assert (readme, page, labels(plot)) == (new_readme, new_page, labels(new_plot)), "run `python -m benchmarks.report`"
