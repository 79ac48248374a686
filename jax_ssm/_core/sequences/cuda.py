"""Turns the sequence options into the operands that `ffi/common/sequences.h` reads."""

from jax import Array, lax

from jax_ssm._core.call import Arrays
from jax_ssm._core.sequences.order import visiting_order


def kernel_operands(operands: Arrays, reverse: bool) -> Arrays:
    """Replaces `segment_ids` by `order` and `lengths`, and makes `offsets` non-decreasing. The rest pass through."""
    operands = dict(operands)
    if "segment_ids" in operands:
        order = visiting_order(operands.pop("segment_ids"), reverse)
        operands |= {"lengths": order.lengths, "order": 2 * order.tokens + order.fresh.astype(order.tokens.dtype)}
    if "offsets" in operands:
        operands["offsets"] = lax.cummax(operands["offsets"], axis=1)
    return operands


def sequences_per_row(offsets: Array | None) -> int:
    return 1 if offsets is None else offsets.shape[1] - 1


def chunks_per_row(tokens: int, offsets: Array | None, size: int) -> int:
    """As `Sequences::chunks_per_row`, for sizing scratch."""
    return -(-tokens // size) + sequences_per_row(offsets) - 1
