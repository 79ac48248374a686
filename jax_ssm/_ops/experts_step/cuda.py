"""The operands and scratch of the kernels in `ffi/experts_step`."""

import math

import jax.numpy as jnp
from jax import Array

from jax_ssm._core.buffers import floats
from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._ops.experts_step.xla import Settings
from jax_ssm._ops.route import cuda as route

_MULTIPLE = 8  # of every width, and of the number of experts
_MOST_TOKENS = 16
_MOST_BYTES_REREAD = 128 << 20  # reading these takes about as long as the launches that sorting by expert would add


def serves(operands: Arrays, settings: Settings) -> bool:
    """Whether the call is one that the kernels are made for. Tokens that choose the same expert each read it."""
    tokens, top_k = math.prod(operands["x"].shape[:2]), settings.rule.top_k
    count, hidden, width = operands["out_kernel"].shape
    sizes = count, hidden, width, operands["x"].shape[2], len(operands.get("shared_out", ()))
    last = {operands[name].dtype for name in ("out_kernel", "latent_out", "shared_out") if name in operands}
    distinct = count * (1 - (1 - top_k / count) ** tokens)  # if the router is even
    each = sum(operands[name].size * operands[name].dtype.itemsize for name in ("in_kernel", "out_kernel")) / count
    return (
        0 < tokens <= _MOST_TOKENS
        and (tokens * top_k - distinct) * each <= _MOST_BYTES_REREAD
        and all(size % _MULTIPLE == 0 for size in sizes)
        and jnp.float64 not in (settings.dtype, *(x.dtype for x in operands.values()))
        and len(last) == 1
        and route.obstacle(count, settings.rule) is None
    )


def forward(wanted: Types, *, settings: Settings, **operands: Array) -> Arrays:
    b, t, d = operands["x"].shape
    _, hidden, width = operands["out_kernel"].shape
    routed, shared = settings.rule.top_k * hidden, len(operands.get("shared_out", ()))
    dense = (name for name in ("router", "shared_gate", "shared_up", "latent_in") if name in operands)
    columns = {f"{name}_y": operands[name].shape[1] for name in dense} | {"gate_y": 1, "normed": d}
    if "latent_in" in operands:
        columns |= {"activations": routed, "mixed": width + shared}
    else:
        columns |= {"activations": routed + shared}
    return call_handler(
        "experts_step_layer",
        operands,
        dict(wanted) | {name: floats(b * t, size) for name, size in columns.items()},
        gated=settings.gated,
        epsilon=settings.epsilon,
        offset=settings.offset,
        multiplier=settings.multiplier,
        to_bfloat16=bool(settings.dtype == jnp.bfloat16),
        to_float16=bool(settings.dtype == jnp.float16),
        **route.attributes(settings.rule),
    )
