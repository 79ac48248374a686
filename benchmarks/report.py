"""Writes the README's summary, and the manual's tables and plot, from the results."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.results import RECORDED, Results

Rows = dict[str, dict[str, Any]]  # by name, as in `Results.rows`

OURS = "cuda"
# What is generated replaces what stands between these lines of a page.
BEGIN, END = "<!-- timings -->", "<!-- end of timings -->"

_ROOT = Path(__file__).resolve().parents[1]
# Families appear in this order. One that is not listed comes last, under its own name.
_TITLES = {
    "ssd": "Mamba-2's scan",
    "scan": "Mamba's selective scan",
    "mamba3": "Mamba-3 between its projections",
    "delta": "Gated delta rule",
    "conv": "Causal convolution",
    "training_attention": "Attention over whole sequences",
    "attention": "Cached attention",
    "grouped_matmul": "Grouped product",
    "layer": "A whole Mamba-2 layer",
    "experts": "A whole layer of experts",
    "model": "Whole models",
    "serving": "Serving",
    "train": "Whole training steps",
    "loss": "Cross-entropy of a linear head",
    "softmax": "Softmax",
    "gated_norm": "Gated norm",
    "mixer": "Fused decoding step",
    "delta_mixer": "Fused decoding step of Gated DeltaNet",
    "project": "Decoding projections",
    "sampling": "Sampling",
    "context": "Context parallelism",
}
_PEERS = {
    "argmax": "`argmax` alone, without settings or checks",
    "cudnn": "cuDNN",
    "flashinfer": "FlashInfer",
    "jla": "jax-linear-attention",
    "separate": "our own prefill and decoding, as two calls",
    "torch": "PyTorch",
    "xla": "plain XLA",
}


def summary(results: Results) -> str:
    """Markdown: for each family and peer, the range of our speed-up over the rows that both ran, and our losses."""
    lines = []
    for family, rows in _by_family(results).items():
        for i, peer in enumerate(_peers(rows)):
            ratios = [times[peer] / times[OURS] for times in map(_times, rows.values()) if peer in times]
            span = " to ".join(dict.fromkeys(map(_ratio, (min(ratios), max(ratios)))))
            losses = f"{sum(ratio < 1 for ratio in ratios)} of {len(ratios)}"
            lines.append([_TITLES.get(family, family) if i == 0 else "", _PEERS.get(peer, peer), span, losses])
    header = ["work", "compared with", "their time ÷ ours", "cases where we are slower"]
    return f"Measured on an {results.card}.\n\n{_markdown(header, lines, text_columns=2)}"


def tables(results: Results) -> str:
    """Markdown: a table for each family, and the card and the versions."""
    parts = [
        f"Times are in µs on an {results.card}, which copies {results.ceilings['terabytes_per_second']:.2f} TB/s and "
        f"multiplies bfloat16 at {results.ceilings['teraflops']:.0f} TFLOP/s. The best of each row is bold."
    ]
    for family, rows in _by_family(results).items():
        peers = _peers(rows)
        header = [family, "jax_ssm", *peers, "floor", "best other ÷ ours", "ours ÷ floor", "our scratch, MiB"]
        header += ["our tokens/s"] * any("tokens_per_second" in row["times"][OURS] for row in rows.values())
        lines = [_cells(name, row, peers) for name, row in rows.items()]
        parts += [f"### {_TITLES.get(family, family)}", _markdown(header, lines, text_columns=1)]
        ours = {name: row["times"][OURS] for name, row in rows.items()}
        if profiles := {name: _profile(entry) for name, entry in ours.items() if "kinds" in entry}:
            parts.append(_breakdown("our kernels by kind", profiles, missing=_figure(0)))
        if latencies := {name: _latencies(entry) for name, entry in ours.items() if "latencies_ms" in entry}:
            parts.append(_breakdown("our latencies, ms", latencies, missing=""))
    entries = [entry for row in _measured(results).values() for entry in row["times"].items()]
    if versions := {(who, entry["version"]) for who, entry in entries if who != OURS}:
        listed = ", ".join(f"{who} ({version})" for who, version in sorted(versions))
        parts += ["### Versions", f"{listed}."]
    return "\n\n".join(parts)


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


def _by_family(results: Results) -> dict[str, Rows]:
    """The rows that have a time of ours."""
    families: dict[str, Rows] = {family: {} for family in _TITLES}
    for name, row in results.rows.items():
        if OURS in _times(row):
            families.setdefault(name.partition("/")[0], {})[name] = row
    return {family: rows for family, rows in families.items() if rows}


def _measured(results: Results) -> Rows:
    return {name: row for rows in _by_family(results).values() for name, row in rows.items()}


def _peers(rows: Rows) -> list[str]:
    """Who else has a time in these rows: other libraries first, and then XLA."""
    return sorted({who for row in rows.values() for who in _times(row)} - {OURS}, key=lambda who: (who == "xla", who))


def _times(row: dict[str, Any]) -> dict[str, float]:
    return {who: entry["us"] for who, entry in row["times"].items() if "us" in entry}


def _profile(entry: dict[str, Any]) -> dict[str, str]:
    compiling = f"{entry['compile_s']:.0f}" if "compile_s" in entry else ""
    return {"tracing and compiling, s": compiling} | {kind: _figure(us) for kind, us in entry["kinds"].items()}


def _latencies(entry: dict[str, Any]) -> dict[str, str]:
    return {kind: _figure(ms) for kind, ms in entry["latencies_ms"].items()}


def _breakdown(title: str, cells: dict[str, dict[str, str]], *, missing: str) -> str:
    """A table with a column for each key that any row's cells have."""
    columns = list(dict.fromkeys(column for each in cells.values() for column in each))
    lines = [[_case(name), *(each.get(column, missing) for column in columns)] for name, each in cells.items()]
    return _markdown([title, *columns], lines, text_columns=1)


def _case(name: str) -> str:
    return name.partition("/")[2].replace(",", ", ").replace("/", ": ")


def _cells(name: str, row: dict[str, Any], others: list[str]) -> list[str]:
    times = _times(row)
    shown = {who: f"**{_figure(us)}**" if us == min(times.values()) else _figure(us) for who, us in times.items()}
    ours = times.pop(OURS)
    return [
        _case(name),
        *(shown.get(who, "") for who in (OURS, *others)),
        _figure(row["floor_us"]),
        f"{min(times.values()) / ours:.2f}" if times else "",
        f"{ours / row['floor_us']:.2f}" if row["floor_us"] else "",
        f"{row['times'][OURS]['scratch_mib']:.0f}" if "scratch_mib" in row["times"][OURS] else "",
        *([f"{rate:,}"] if (rate := row["times"][OURS].get("tokens_per_second")) else []),
    ]


def _figure(us: float) -> str:
    return f"{us:.1f}" if us < 100 else f"{us:.0f}"


def _ratio(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"


def _markdown(header: list[str], lines: list[list[str]], *, text_columns: int) -> str:
    rule = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))


def _filled(page: Path, generated: str) -> str:
    before, _, rest = page.read_text("utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} needs the lines {BEGIN} and {END}")
    return f"{before}{BEGIN}\n\n{generated}\n\n{END}{after}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Both pages must hold the lines {BEGIN} and {END}.")
    parser.add_argument("--results", type=Path, default=RECORDED, help="the folder of timings.json")
    parser.add_argument("--readme", type=Path, default=_ROOT / "README.md", help="the page for the summary")
    parser.add_argument("--page", type=Path, default=_ROOT / "docs/performance.md", help="the page for every row")
    parser.add_argument("--plot", type=Path, default=_ROOT / "docs/performance.svg")
    arguments = parser.parse_args(argv)
    results = Results.read(arguments.results)
    if not _measured(results):
        parser.error("there are no figures of our kernels yet; run `python -m benchmarks` on a GPU")
    generated = {arguments.readme: summary(results), arguments.page: tables(results)}
    try:
        pages = {page: _filled(page, text) for page, text in generated.items()}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for page, text in pages.items():
        page.write_text(text, "utf-8")
    plot(results, arguments.plot)


if __name__ == "__main__":
    main()
