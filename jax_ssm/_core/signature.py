"""Describes a call by a letter for each axis, such as "bthp". Shapes, batching and sharding all follow from them.

- `b` is the batch, `h` the heads or channels, and `g` groups of consecutive heads. `1` is an axis of size 1 that
  broadcasts. Other lowercase letters mean what the op likes. Uppercase letters are reserved: each `vmap` prepends one.
- Only letters in `split` are divided among devices (`g` follows `h`). Any other sharding is gathered first.
- A result that lacks a split letter is a sum over it, unless it is `shared`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

FrozenPlan = tuple[tuple[str, tuple[str, ...]], ...]  # each letter, with the mesh axes that split it


def leading_letters(count: int) -> str:
    """Letters for any number of leading axes: `b`, and then some that no op uses."""
    return "".join(chr(ord("\N{GREEK SMALL LETTER ALPHA}") + i - 1) if i else "b" for i in range(count))


@dataclass(frozen=True)
class Port:
    """One operand or result.

    A `shared` result is computed alike by all shards that hold the same part of it, as a cache is by the heads of a
    group, so their copies are not added up. A `shared` operand is such a result's cotangent, and one shard sees it.
    """

    name: str
    letters: str
    dtype: np.dtype
    shared: bool = False

    def prefixed(self, *, name: str = "", letters: str = "") -> Self:
        return replace(self, name=name + self.name, letters=letters + self.letters)


@dataclass(frozen=True)
class Signature:
    """The ports of one call. `fixed` gives the sizes of unsplit letters that no operand has."""

    operands: tuple[Port, ...]
    results: tuple[Port, ...]
    split: str
    fixed: tuple[tuple[str, int], ...] = ()
    runs: tuple[tuple[str, int], ...] = ()  # how many consecutive items of a split letter stay on one device
    plan: FrozenPlan = ()  # by which this signature, of one device's share, was cut from the whole call's

    @property
    def mapped(self) -> str:
        """The letters of `vmap`, outermost first."""
        return "".join(filter(str.isupper, self.split))

    def sizes(self, xs: Sequence[Any]) -> dict[str, int]:
        sizes = {"1": 1, **dict(self.fixed)}
        for port, x in zip(self.operands, xs, strict=True):
            if tuple(sizes.setdefault(c, n) for c, n in zip(port.letters, x.shape, strict=True)) != x.shape:
                raise ValueError(f"{port.name} has shape {x.shape}, which is not {port.letters} with {sizes}")
        return sizes

    def result_types(self, xs: Sequence[Any]) -> dict[str, jax.ShapeDtypeStruct]:
        sizes = self.sizes(xs)
        return {p.name: jax.ShapeDtypeStruct([sizes[c] for c in p.letters], p.dtype) for p in self.results}

    def without(self, letter: str) -> Self:
        """The signature of one element of a `vmap`."""
        operands, results = (
            tuple(replace(port, letters=port.letters.removeprefix(letter)) for port in ports)
            for ports in (self.operands, self.results)
        )
        return replace(self, operands=operands, results=results, split=self.split.removeprefix(letter))
