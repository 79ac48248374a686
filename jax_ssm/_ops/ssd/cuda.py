"""The operands and scratch of the kernels in `ffi/ssd`."""

from collections.abc import Mapping

_MAX_SIZE = 256


def obstacle(sizes: Mapping[str, int]) -> str | None:
    large = [f"{letter} is {sizes[letter]}" for letter in "pn" if sizes[letter] > _MAX_SIZE]
    return f"{' and '.join(large)}, past the kernels' limit of {_MAX_SIZE}" if large else None


def forward(wanted, **operands): ...
def backward(wanted, **operands): ...
