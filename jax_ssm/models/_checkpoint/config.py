"""Reads the values of a `config.json`, with messages that name the key."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from jax_ssm._core.checks import Arguments

MAX_SIZE = 2**24
_MAX_LAYERS = 2**12


def parse_json(check: Arguments, name: str, data: bytes | str) -> dict[str, Any]:
    """The object in a JSON file. `transformers` spells infinity either bare or as `{"__float__": "Infinity"}`."""
    try:
        values = json.loads(data, object_hook=lambda x: float(x["__float__"]) if x.keys() == {"__float__"} else x)
    except ValueError as error:
        check.fail(f"{name} is not valid JSON: {error}.")
    if not isinstance(values, dict):
        check.fail(f"{name} holds a {type(values).__name__}, but must hold a JSON object.")
    return values


@dataclass(frozen=True)
class Config:
    """Each getter returns its default where the key is absent or null. Without a default, the key is required.

    Attributes:
      stored_layers: How many layers the tensors that come with the config hold.
    """

    check: Arguments
    values: Mapping[str, Any]
    stored_layers: float = math.inf

    def fail(self, key: str, complaint: str) -> NoReturn:
        self.check.fail(f"the config's {key} is {json.dumps(self.values.get(key), default=repr)}, but {complaint}.")

    def has(self, key: str) -> bool:
        return self.values.get(key) not in (None, "auto")

    def get(self, key: str, default: Any, valid: Callable[[Any], bool], wanted: str) -> Any:
        if not self.has(key):
            if default is None:
                self.check.fail(f"the config has no {key}. Add it: {wanted}.")
            return default
        if not valid(self.values[key]):
            self.fail(key, f"must be {wanted}")
        return self.values[key]

    def size(self, key: str, default: int | None = None) -> int:
        def valid(x: Any) -> bool:
            return _is_number(x) and 1 <= x <= MAX_SIZE and x % 1 == 0

        return int(self.get(key, default, valid, f"an integer from 1 to {MAX_SIZE}"))

    def nullable_size(self, key: str, default: int | None) -> int | None:
        """A size for which null has a meaning of its own. Only an absent key gives the default."""
        return default if key not in self.values else self.size(key) if self.has(key) else None

    def count(self, key: str, default: int) -> int:
        return int(self.get(key, default, _is_count, "an integer that is not negative"))

    def layer_indices(self, key: str, default: Collection[int]) -> Collection[int]:
        return self.get(key, default, lambda x: isinstance(x, list) and all(map(_is_count, x)), "a list of layers")

    def depth(self, key: str, default: int | None = None) -> int:
        """A number of layers."""
        depth = self.size(key, default)
        self.check_depth(key, depth)
        return depth

    def check_depth(self, key: str, depth: int) -> None:
        if depth > self.stored_layers:
            self.check.fail(f"the config's {key} gives {depth} layers, but the checkpoint holds {self.stored_layers}.")
        if depth > _MAX_LAYERS:
            self.check.fail(f"the config's {key} gives {depth} layers, but the limit is {_MAX_LAYERS}.")

    def number(self, key: str, default: float | None = None) -> float:
        return float(self.get(key, default, lambda x: _is_number(x) and math.isfinite(x), "a finite number"))

    def positive(self, key: str, default: float | None = None) -> float:
        return float(self.get(key, default, lambda x: _is_number(x) and 0 < x < math.inf, "a positive number"))

    def nonnegative(self, key: str, default: float) -> float:
        return float(self.get(key, default, lambda x: _is_number(x) and 0 <= x < math.inf, "a number of at least 0"))

    def numbers(self, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        """A list as long as the default."""

        def valid(x: Any) -> bool:
            return isinstance(x, list | tuple) and len(x) == len(default) and all(map(_is_number, x))

        return tuple(map(float, self.get(key, default, valid, f"a list of {len(default)} numbers")))

    def flag(self, key: str, default: bool) -> bool:
        return self.get(key, default, lambda x: isinstance(x, bool), "true or false")

    def choice(self, key: str, *choices: Any) -> Any:
        """One of `choices`, by default the first. This is how a family refuses what it cannot honour."""
        value = self.values[key] if self.has(key) else choices[0]
        if value not in choices:
            *others, last = map(json.dumps, choices)
            self.fail(key, f"jax_ssm supports only {', '.join(others)}{' or ' if others else ''}{last}")
        return value

    def kinds(self, key: str, kinds: Mapping[str, Any], depth: int | None = None) -> list[Any]:
        """A list or a string with an item for each of `depth` layers, looked up in `kinds`."""
        items = self.get(key, None, lambda x: isinstance(x, list | str) and len(x) > 0, "the kind of each layer")
        self.check_depth(key, len(items))
        if depth not in (None, len(items)):
            self.check.fail(f"the config's {key} has {len(items)} layers, but its num_hidden_layers is {depth}.")
        for item in items:
            if not isinstance(item, str) or item not in kinds:
                self.check.fail(f"the config's {key} has {item!r}, but jax_ssm supports only {', '.join(kinds)}.")
        return [kinds[item] for item in items]

    def section(self, key: str) -> "Config":
        return replace(self, values=self.get(key, {}, lambda x: isinstance(x, Mapping), "an object"))

    def either(self, *keys: str) -> str:
        """The first of these spellings that the config uses, or else the last."""
        return next((key for key in keys if self.has(key)), keys[-1])


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value % 1 == 0


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value == value
