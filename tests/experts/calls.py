"""Compares `nn.Experts` with its reference."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ssm._ops.project.api import Norm, Residual
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._part import Block, Memory
from tests.experts import reference
from tests.support.accuracy import LIMITS, assert_close, in_float64, normal, remembered, with_gradients

# The layer rounds after each of its products and activations, and the limits are for one op.
ROUNDINGS = 3


@jax.jit
def trained(layer, x, ids, cotangents):
    def call(operands):
        return operands[0](operands[1], segment_ids=ids, return_balance=True)

    results, gradients = with_gradients(call)((layer, x), cotangents)
    return results, jax.tree.leaves(gradients)


def _exact(layer, x, ids, cotangents):
    results, gradients = with_gradients(lambda operands: reference.experts(*operands, ids >= 0))((layer, x), cotangents)
    return results, jax.tree.leaves(gradients)


def _in_float64(*arguments):
    return in_float64(_exact, *arguments)


def _is_close_call(layer, x, noise):
    """The tokens whose choice of experts a rounding could change."""
    bias = None if layer.router.selection_bias is None else layer.router.selection_bias[...]
    ranks, _, _ = reference.route((x @ layer.router.kernel[...])[None] + jnp.stack([noise, -noise]), bias, layer.rule)
    return ((ranks[0] < layer.rule.top_k) != (ranks[1] < layer.rule.top_k)).any(-1)


def assert_trains(implementation, shape, dtype="float32", seed=0, **keywords):
    """Checks the output, the balance and every gradient, with NaN at the padding."""
    rng = np.random.default_rng(seed)
    ours, plain = (
        reference.build(shape[2], seed, param_dtype=dtype, implementation=each, **keywords)
        for each in (implementation, None)
    )
    x, padding = normal(rng, shape, dtype), rng.random(shape[:2]) < 0.2
    padding |= in_float64(_is_close_call, plain, x, normal(rng, (*shape[:2], plain.num_experts), scale=1e-3))
    x[padding], ids = np.nan, -padding.astype(np.int32)
    cotangents = normal(rng, shape, dtype), np.float32(3)
    got, want = trained(ours, x, ids, cotangents), remembered(_in_float64, plain, x, ids, cotangents)
    assert (got[0][0].dtype, got[0][1].dtype) == (x.dtype, np.float32)
    assert_close(got[0], want[0], ROUNDINGS * LIMITS[dtype][0])
    assert_close(got[1], want[1], ROUNDINGS * LIMITS[dtype][1])


def step(layer, x, scale):
    """As a model calls the layer to decode. Without `scale`, there is no norm and no residual."""
    block = Block() if scale is None else Block(Norm(scale, 0.1, offset=1.0), Residual(x, 4.0))
    return layer.forward(x, Memory(), Batch(upcoming=layer.router.kernel[...]), block).y


def exact_step(layer, x, scale):
    if scale is None:
        return reference.experts(layer, x)[0]
    normed = x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 0.1) * (1 + scale[None, None])
    return x + 4 * reference.experts(layer, normed)[0]


def assert_steps(implementation, shape, dtype="float32", seed=0, normed=True, **keywords):
    """Checks the fused step. With a norm, the stream is float32, as in a model."""
    rng = np.random.default_rng(seed)
    layer = reference.build(
        shape[2], seed, **{"param_dtype": dtype} | keywords, dtype=dtype, implementation=implementation
    )
    x = normal(rng, shape, "float32" if normed else dtype)
    scale = normal(rng, shape[2], dtype, 0.2) if normed else None
    traced = jax.jit(step).trace(layer, x, scale)
    assert "experts_step" in str(traced.jaxpr)
    y = traced.lower().compile()(layer, x, scale)
    assert y.dtype == x.dtype
    assert_close(y, in_float64(exact_step, layer, x, scale), LIMITS[dtype][0])
