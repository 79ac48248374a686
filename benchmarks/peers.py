"""Adds other libraries' figures, measured in the same way on the same card, to the results.

The file is a JSON list of objects such as
{"row": "ssd/8,4096,80,64,1,128/forward", "peer": "mamba-ssm", "version": "2.3.2", "us": 1610, "scratch_mib": 21}.
"scratch_mib" is optional. Of several figures for one row and peer, such as for its chunk sizes, the best counts.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.results import RECORDED, Results

_REQUIRED = {"row", "peer", "version", "us"}


def merge(results: Results, figures: list[dict[str, Any]]) -> list[str]:
    """Returns the rows that were left out, because the results do not have them."""
    if incomplete := [figure for figure in figures if not figure.keys() >= _REQUIRED]:
        raise ValueError(f"{incomplete[0]} lacks {', '.join(sorted(_REQUIRED - incomplete[0].keys()))}")
    for figure in sorted(figures, key=lambda figure: -figure["us"]):
        if figure["row"] in results.rows:
            times = results.rows[figure["row"]]["times"]
            times[figure["peer"]] = {key: figure[key] for key in ("us", "scratch_mib", "version") if key in figure}
    return sorted({figure["row"] for figure in figures} - results.rows.keys())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--results", type=Path, default=RECORDED, help="the folder of timings.json")
    arguments = parser.parse_args(argv)
    results = Results.read(arguments.results)
    try:
        unknown = merge(results, json.loads(arguments.file.read_text()))
    except (OSError, ValueError) as error:
        parser.error(f"{arguments.file}: {error}")
    results.write(arguments.results)
    for name in unknown:
        print(f"left out {name}: the results have no such row")


if __name__ == "__main__":
    main()
