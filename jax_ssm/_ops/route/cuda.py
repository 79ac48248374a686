"""The operands and scratch of the kernels in `ffi/route`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.extension import call_handler
from jax_ssm._ops.route.xla import Rule

_MAX_EXPERTS = 512
_LANES = 32  # a lane of a warp holds one choice, or one group
_TOKENS_AT_ONCE, _MOST_BLOCKS = 32, 128


def obstacle(num_experts: int, rule: Rule) -> str | None:
    if num_experts > _MAX_EXPERTS:
        return f"num_experts is {num_experts}, above {_MAX_EXPERTS}"
    if rule.top_k > _LANES:
        return f"top_k is {rule.top_k}, above {_LANES}"
    if rule.top_groups < rule.num_groups > _LANES:
        return f"num_groups is {rule.num_groups}, above {_LANES}"
    return None


def forward(wanted: Types, *, rule: Rule, **operands: Array) -> Arrays:
    tokens, count = operands["logits"].shape
    blocks = min(-(-tokens // _TOKENS_AT_ONCE), _MOST_BLOCKS)
    results = dict.fromkeys(("experts", "places"), jax.ShapeDtypeStruct((tokens, rule.top_k), jnp.int32))
    results["weights"] = jax.ShapeDtypeStruct((tokens, rule.top_k), jnp.float32)
    results["sizes"] = jax.ShapeDtypeStruct((count,), jnp.int32)
    results["counts"] = jax.ShapeDtypeStruct((blocks, count + 1), jnp.int32)
    return call_handler("route_forward", operands, results, **attributes(rule))


def backward(wanted: Types, *, rule: Rule, **operands: Array) -> Arrays:
    return call_handler("route_backward", operands, wanted, **attributes(rule))


def attributes(rule: Rule) -> dict[str, Any]:
    return {f"rule_{name}": value for name, value in rule._asdict().items()}
