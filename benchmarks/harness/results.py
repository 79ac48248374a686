"""The file of recorded figures."""

import dataclasses
import json
from pathlib import Path
from typing import Any

RECORDED = Path(__file__).resolve().parents[1] / "results"
FILE_NAME = "timings.json"


@dataclasses.dataclass
class Results:
    """All figures from one card.

    Attributes:
      card: Its name.
      ceilings: The fields of `Ceilings`, as last measured.
      rows: By name, "floor_us" and "times". That maps an implementation or a peer to its "version", and to what
        `timing.measure` gives or an "error".
    """

    card: str = ""
    ceilings: dict[str, float] = dataclasses.field(default_factory=dict)
    rows: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Results":
        """The figures in `folder`, or else the recorded ones, so that a partial run adds to a whole table."""
        paths = [path for path in (folder / FILE_NAME, RECORDED / FILE_NAME) if path.exists()]
        return cls(**json.loads(paths[0].read_text())) if paths else cls()

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{FILE_NAME}.partial"
        partial.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")
        partial.replace(folder / FILE_NAME)

    def row(self, name: str) -> dict[str, Any]:
        return self.rows.setdefault(name, {"times": {}})
