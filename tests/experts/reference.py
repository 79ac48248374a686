"""`nn.Experts` as its manual defines it, with every expert run on every token."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ssm import nn
from tests.support.accuracy import normal

KINDS = {
    "plain": {},
    "qwen": {"shared_features": 16, "shared_gate": True},
    "jamba": {"normalize": False},
    "lfm2": {"router": "sigmoid", "selection_bias": True, "epsilon": 0.1, "routed_scale": 1.5},
    "nemotron": {
        "router": "sigmoid",
        "router_dtype": "float32",
        "selection_bias": True,
        "num_groups": 4,
        "top_groups": 2,
        "routed_scale": 2.5,
        "gated": False,
        "shared_features": 40,
        "latent_features": 16,
    },
}


def abstract(width=32, **keywords):
    keywords = {"hidden_features": 24, "num_experts": 16, "top_k": 3} | keywords
    return nnx.eval_shape(lambda: nn.Experts(width, **{"rngs": nnx.Rngs(0)} | keywords))


def build(width=32, seed=0, **keywords):
    """A layer in which every matrix keeps the size of its input, and no bias is zero."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda x: normal(rng, x.shape, x.dtype, x.shape[-2] ** -0.5 if x.ndim > 1 else 0.2), abstract(width, **keywords)
    )


def ranks(x):
    """0 for the largest along the last axis. A tie goes to the lower index."""
    return jnp.argsort(jnp.argsort(-x, stable=True))


def route(logits, bias, rule):
    """Each expert's rank, its weight (0 unless it is chosen), and its share of the scores."""
    scores = jax.nn.sigmoid(logits) if rule.sigmoid else jax.nn.softmax(logits)
    keys = scores if bias is None else scores + jax.lax.broadcast_to_rank(bias, scores.ndim)
    groups = keys.reshape(*keys.shape[:-1], rule.num_groups, -1)
    is_open = ranks(jnp.sort(groups)[..., -2:].sum(-1)) < rule.top_groups
    rank = ranks(jnp.where(is_open[..., None], groups, -jnp.inf).reshape(keys.shape))
    weights = jnp.where(rank < rule.top_k, scores, 0)
    if rule.normalize:
        weights /= weights.sum(-1, keepdims=True) + rule.epsilon * rule.sigmoid
    return rank, rule.scale * weights, scores / scores.sum(-1, keepdims=True)


def experts(layer, x, real=None):
    """`(y, balance)`."""

    def linear(projection, x):
        if projection is None:
            return x
        return x @ projection.kernel[...] + (0 if projection.bias is None else projection.bias[...][None, None])

    def activation(gate, up):
        return jax.nn.silu(gate) * up if gated else jnp.maximum(up, 0) ** 2

    router, routed, shared, gated = layer.router, layer.routed, layer.shared, layer.routed.gated
    real = jnp.ones(x.shape[:2], bool)[..., None] if real is None else real[..., None]
    x, bias = jnp.where(real, x, 0), None if router.selection_bias is None else router.selection_bias[...]
    rank, weights, shares = route(x @ router.kernel[...], bias, layer.rule)
    inner = jnp.einsum("bti,eio->bteo", linear(layer.latent_in, x), routed.in_kernel[...])
    inner = activation(inner[..., ::2], inner[..., 1::2] if gated else inner)
    y = linear(layer.latent_out, jnp.einsum("bte,btei,eio->bto", weights, inner, routed.out_kernel[...]))
    if shared is not None:
        inner = activation(linear(shared.in_proj["gate" if gated else "up"], x), linear(shared.in_proj["up"], x))
        if router.shared_gate is not None:
            inner *= jax.nn.sigmoid(x @ router.shared_gate[...])
        y += linear(shared.out_proj, inner)
    chosen = (rank < layer.rule.top_k).astype(x.dtype)
    return jnp.where(real, y, 0), layer.num_experts * chosen.mean((0, 1), where=real) @ shares.mean((0, 1), where=real)
