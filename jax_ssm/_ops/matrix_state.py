"""What `ssd` and `gated_delta_rule` share: each head's state is a `p` by `n` matrix that decays as a whole."""

from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.buffers import buffer_like
from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._core.sequences.cuda import kernel_operands, sequences_per_row

_MAX_SIZE = 256
_VECTOR = 8  # the chunked kernels take p and n in multiples of this
_FEW_TOKENS = 16  # a slot for each token needs the token-by-token kernel, and is allowed up to here
_FEW_ON_AVERAGE = 2
_NO_DECAY_BELOW = -1e4  # exp gives 0 here in every dtype, and the sums of a chunk stay finite


def obstacle(sizes: Mapping[str, int]) -> str | None:
    large = [f"{letter} is {sizes[letter]}" for letter in "pn" if sizes[letter] > _MAX_SIZE]
    return f"{' and '.join(large)}, past the kernels' limit of {_MAX_SIZE}" if large else None


def has_few_tokens(arguments: Mapping[str, Any]) -> bool:
    """Whether the token-by-token kernel serves a forward pass, rather than the chunked ones."""
    return bool(
        arguments["x"].shape[1] <= max(_FEW_TOKENS, _FEW_ON_AVERAGE * sequences_per_row(arguments.get("offsets")))
    )


def in_one_dtype(arguments: dict[str, Any], factors: Collection[str]) -> dict[str, Any]:
    """Casts what goes through the tensor cores to the dtype of `x`, unless that is float16 and might overflow."""
    names = arguments.keys() & factors
    dtype = arguments["x"].dtype
    if dtype == jnp.float16 and any(arguments[name].dtype != dtype for name in names):
        dtype = jnp.float32
    return arguments | {name: arguments[name].astype(dtype) for name in names}


def padded(operands: Arrays, factors: Collection[str]) -> Arrays:
    """Pads `p` and `n` of what goes through the tensor cores, for the chunked kernels."""
    return operands | {
        name: jnp.pad(operands[name], [(0, 0)] * 3 + [(0, -operands[name].shape[3] % _VECTOR)])
        for name in operands.keys() & factors
    }


def call_step(handler: str, wanted: Types, operands: Arrays, *, reverse: bool, **attributes: Any) -> Arrays:
    """Calls a token-by-token kernel, which always writes `y`."""
    results = {"y": buffer_like(operands["x"]), "state": wanted.get("state")}
    operands = kernel_operands(operands, reverse)
    return call_handler(handler, operands, results, in_place=("state",), reverse=reverse, **attributes)


def chunk_decays(log_decay: Array, fresh: Array | None) -> Array:
    """(b, size, h) -> (b, h, i, j): what is left at token i of the incoming state (j = 0) or of token j - 1.

    Each is a sum of its own terms. Differences of a running sum would cancel, in the values and in the gradients.
    """
    size = log_decay.shape[1]
    i, j = jnp.arange(size)[:, None], jnp.arange(size + 1)[None]
    terms = jnp.where(i >= j, jnp.maximum(log_decay, _NO_DECAY_BELOW).swapaxes(1, 2)[..., None], 0)
    sums = jnp.matmul(jnp.tri(size, dtype=terms.dtype), terms, precision=lax.Precision.HIGHEST)
    seen = (i + 1 >= j)[None, None]
    if fresh is not None:
        segment = jnp.cumsum(fresh, axis=1)
        seen = seen & (segment[:, :, None] == jnp.pad(segment, [(0, 0), (1, 0)])[:, None])[:, None]
    return jnp.where(seen, jnp.exp(jnp.where(seen, sums, 0)), 0)
