"""Finds the families and picks rows from them."""

import fnmatch
import importlib
import pkgutil
import traceback
from collections.abc import Sequence

import benchmarks
from benchmarks.harness.row import Row


def modules() -> list[str]:
    found = pkgutil.iter_modules(benchmarks.__path__)
    return [module.name for module in found if not module.ispkg and not module.name.startswith("_")]


def matches(name: str, filters: Sequence[str]) -> bool:
    """A filter is the start of a row's name, up to a slash or a comma, and may hold `*`."""
    patterns = [start + rest for start in filters for rest in (("*",) if start.endswith("/") else ("", "[/,]*"))]
    return not filters or any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def find_rows(filters: Sequence[str] = ()) -> tuple[list[Row], list[str]]:
    """The rows that match any filter, and the modules that failed to list theirs."""
    rows, broken = [], []
    for name in modules():
        try:
            module = importlib.import_module(f"benchmarks.{name}")
            rows += [row for row in getattr(module, "rows", list)() if matches(row.name, filters)]
        except Exception:
            traceback.print_exc()
            broken.append(name)
    return rows, broken
