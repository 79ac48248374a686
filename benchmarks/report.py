"""Draws the manual's table and plot from the results."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.results import RECORDED, Results

OURS = "cuda"
# The table replaces what stands between these lines of a page.
BEGIN, END = "<!-- timings -->", "<!-- end of timings -->"

_DOCS = Path(__file__).resolve().parents[1] / "docs"


def table(results: Results) -> str:
    """Markdown: a table for each family, and the card and the versions."""
    lines = [
        f"Times are in µs on an {results.card}, which copies {results.ceilings['terabytes_per_second']:.2f} TB/s and "
        f"multiplies bfloat16 at {results.ceilings['teraflops']:.0f} TFLOP/s. The best of each row is bold."
    ]
    rows = _measured(results)
    for family, group in itertools.groupby(rows, _family):
        names = list(group)
        others = list(dict.fromkeys(other for name in names for other in _times(rows[name]) if other != OURS))
        header = [family, "jax_ssm", *others, "floor", "best other ÷ ours", "ours ÷ floor", "our scratch, MiB"]
        header += ["our tokens/s"] * ("tokens_per_second" in rows[names[0]]["times"][OURS])
        lines += ["", _table_line(header), _table_line(["---"] + ["---:"] * (len(header) - 1))]
        lines += [_table_line(_cells(name, rows[name], others)) for name in names]
    versions = {(who, entry["version"]) for row in rows.values() for who, entry in row["times"].items() if who != OURS}
    if versions:
        lines += ["", "Versions: " + ", ".join(f"{who} ({version})" for who, version in sorted(versions)) + "."]
    return "\n".join(lines)


def plot(results: Results, path: Path) -> None:
    """For each row that has a rival, how close ours and the best other come to the floor."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = {name: row for name, row in _measured(results).items() if len(_times(row)) > 1}
    figure = Figure(figsize=(9, 1.2 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for i, row in enumerate(rows.values()):
        times = _times(row)
        rival = min(times.keys() - {OURS}, key=times.__getitem__)
        for who, shift, color, legend in ((OURS, -0.2, "#1b6ec2", "jax_ssm"), (rival, 0.2, "#aab2bb", "best other")):
            share = 100 * row["floor_us"] / times[who]
            bar = axes.barh(i + shift, share, 0.38, color=color, label=legend if i == 0 else None)
            axes.bar_label(bar, [f"{_figure(times[who])} µs" + f", {who}" * (who != OURS)], padding=3, fontsize=7)
    axes.axvline(100, color="black", linewidth=0.8, linestyle=":", label="floor")
    axes.set_yticks(range(len(rows)), list(rows), fontsize=8)
    axes.set(xlim=(0, 125), ylim=(len(rows) - 0.4, -0.6), xlabel=f"% of the highest possible speed ({results.card})")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    with rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):  # the same results give the same file
        figure.savefig(path, dpi=150, metadata={"Date": None})


def _measured(results: Results) -> dict[str, dict[str, Any]]:
    rows = {name: row for name, row in results.rows.items() if OURS in _times(row)}
    families = list(dict.fromkeys(map(_family, rows)))
    return dict(sorted(rows.items(), key=lambda item: families.index(_family(item[0]))))


def _family(name: str) -> str:
    return name.partition("/")[0]


def _times(row: dict[str, Any]) -> dict[str, float]:
    return {who: entry["us"] for who, entry in row["times"].items() if "us" in entry}


def _cells(name: str, row: dict[str, Any], others: list[str]) -> list[str]:
    times = _times(row)
    shown = {who: f"**{_figure(us)}**" if us == min(times.values()) else _figure(us) for who, us in times.items()}
    ours = times.pop(OURS)
    return [
        name.partition("/")[2].replace(",", ", ").replace("/", ": "),
        *(shown.get(who, "") for who in (OURS, *others)),
        _figure(row["floor_us"]),
        f"{min(times.values()) / ours:.2f}" if times else "",
        f"{ours / row['floor_us']:.2f}" if row["floor_us"] else "",
        f"{row['times'][OURS]['scratch_mib']:.0f}",
        *([f"{rate:,}"] if (rate := row["times"][OURS].get("tokens_per_second")) else []),
    ]


def _figure(us: float) -> str:
    return f"{us:.1f}" if us < 100 else f"{us:.0f}"


def _table_line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RECORDED, help="the folder of timings.json")
    parser.add_argument("--page", type=Path, default=_DOCS / "performance.md", help=f"holds {BEGIN} and {END}")
    parser.add_argument("--plot", type=Path, default=_DOCS / "performance.svg")
    arguments = parser.parse_args(argv)
    results = Results.read(arguments.results)
    if not _measured(results):
        parser.error("there are no figures of our kernels yet; run `python -m benchmarks` on a GPU")
    before, _, rest = (arguments.page.read_text("utf-8") if arguments.page.exists() else "").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        parser.error(f"{arguments.page} needs the lines {BEGIN} and {END}")
    arguments.page.write_text(f"{before}{BEGIN}\n\n{table(results)}\n\n{END}{after}", "utf-8")
    plot(results, arguments.plot)


if __name__ == "__main__":
    main()
