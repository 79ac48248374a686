"""The operands and scratch of the kernels in `ffi/scan`."""

from collections.abc import Mapping

_MAX_STATE = 256


def obstacle(sizes: Mapping[str, int]) -> str | None:
    return f"n is {sizes['n']}, past the kernels' limit of {_MAX_STATE}" if sizes["n"] > _MAX_STATE else None


def forward(wanted, **operands): ...
def backward(wanted, **operands): ...
