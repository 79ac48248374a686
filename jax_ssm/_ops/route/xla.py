"""`route` in `jax.numpy`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ssm._core.call import Arrays


class Rule(NamedTuple):
    """How a router's logits choose and weigh experts. The fields are keywords of `nn.Experts`."""

    top_k: int
    sigmoid: bool
    normalize: bool
    epsilon: float
    scale: float
    num_groups: int
    top_groups: int


def forward(*, logits: Array, rule: Rule, bias: Array | None = None, real: Array | None = None) -> Arrays:
    experts, count = choose(logits, bias, rule), logits.shape[1]
    bins = (experts if real is None else jnp.where(real[:, None], experts, count)).ravel()
    sorted_bins, order = lax.sort_key_val(bins, jnp.arange(bins.size, dtype=jnp.int32))
    starts = jnp.searchsorted(sorted_bins, jnp.arange(count + 1, dtype=jnp.int32))
    return {
        "experts": experts,
        "weights": weigh(logits, experts, rule),
        "places": inverse(order).reshape(experts.shape),
        "sizes": jnp.diff(starts),
    }


def weights(*, logits: Array, experts: Array, rule: Rule) -> Arrays:
    return {"weights": weigh(logits, experts, rule)}


def choose(logits: Array, bias: Array | None, rule: Rule) -> Array:
    """Each token's experts, the best first. A tie goes to the lower index, and NaN counts as infinity."""
    keys = logits
    if bias is not None or rule.top_groups < rule.num_groups:  # otherwise the scores are in the order of the logits
        keys = scores(logits, rule) if bias is None else scores(logits, rule) + bias.astype(logits.dtype)[None]
    keys = _comparable(keys)
    if rule.top_groups < rule.num_groups:
        grouped = keys.reshape(len(keys), rule.num_groups, keys.shape[1] // rule.num_groups)
        merits = lax.top_k(grouped, min(2, grouped.shape[2]))[0].sum(axis=2)
        is_open = _one_hot(lax.top_k(_comparable(merits), rule.top_groups)[1], rule.num_groups).any(axis=1)
        keys = jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(keys.shape)
    return lax.top_k(keys, rule.top_k)[1]


def scores(logits: Array, rule: Rule) -> Array:
    return jax.nn.sigmoid(logits) if rule.sigmoid else jax.nn.softmax(logits)


def weigh(logits: Array, experts: Array, rule: Rule) -> Array:
    """What multiplies the output of each chosen expert."""
    # The transpose of a gather would be a scatter, and this one's is a single pass.
    chosen = jnp.where(_one_hot(experts, logits.shape[1]), logits[:, None], 0).sum(axis=2)
    if rule.sigmoid:
        own = jax.nn.sigmoid(chosen)
        return rule.scale * (_shares(own, rule.epsilon) if rule.normalize else own)
    if rule.normalize:
        return rule.scale * jax.nn.softmax(chosen)
    return rule.scale * jnp.exp(chosen - jax.nn.logsumexp(logits, axis=1, keepdims=True))


def probabilities(logits: Array, rule: Rule) -> Array:
    """The scores, made to sum to 1."""
    return jax.nn.softmax(jax.nn.log_sigmoid(logits) if rule.sigmoid else logits)


def inverse(permutation: Array) -> Array:
    indices = jnp.arange(len(permutation), dtype=permutation.dtype)
    return jnp.zeros_like(permutation).at[permutation].set(indices, unique_indices=True)


def _shares(weights: Array, epsilon: float) -> Array:
    """`weights / (sum + epsilon)`. The derivative of a plain quotient squares the divisor, which may underflow."""
    total = weights.sum(axis=1, keepdims=True) + epsilon
    factor = lax.stop_gradient(1 / total)
    return (weights * factor) / (total * factor)


def _comparable(keys: Array) -> Array:
    """`top_k` tells NaNs, and zeros, apart by their signs."""
    return jnp.where(jnp.isnan(keys), jnp.inf, jnp.where(keys == 0, 0, keys))


def _one_hot(indices: Array, count: int) -> Array:
    return indices[..., None] == jnp.arange(count, dtype=indices.dtype)[None, None]
