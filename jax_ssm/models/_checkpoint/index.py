"""The names of the files that hold weights, and the index of a checkpoint in shards."""

from pathlib import PurePosixPath, PureWindowsPath

from jax_ssm._core.checks import Arguments
from jax_ssm.models._checkpoint.config import parse_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

# Where `transformers` looks for weights, in its order.
ENTRY_POINTS = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
WEIGHTS_KEY = "transformers_weights"  # of a config: the file to take in place of those


def parse_index(check: Arguments, name: str, data: bytes) -> dict[str, object]:
    """Each tensor's file, as the index gives it. Pass one through `inside` before using it."""
    weight_map = parse_json(check, name, data).get("weight_map")
    if not isinstance(weight_map, dict):
        check.fail(f"{name} has no weight_map from each tensor to its file.")
    return weight_map


def inside(file: object) -> str | None:
    """The file's name in its plain spelling, or None unless it is a path that stays within the folder."""
    if not isinstance(file, str) or "\0" in file:
        return None
    path = PureWindowsPath(file)  # which knows both separators, and drives
    return str(PurePosixPath(*path.parts)) if path.parts and not path.anchor and ".." not in path.parts else None
