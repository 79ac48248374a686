"""The operands and scratch of the kernels in `ffi/conv`."""

_MAX_WIDTH = 8


def obstacle(k: int) -> str | None:
    return f"k is {k}, past the kernels' limit of {_MAX_WIDTH}" if k > _MAX_WIDTH else None


def forward(wanted, **operands): ...
def backward(wanted, **operands): ...
