"""Causal attention over whole sequences, without a cache: cuDNN where it can serve, and otherwise blockwise XLA."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jax_ssm._core import backend, sharding
from jax_ssm._core.call import Arrays, Implementation, Op
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.primitive import run
from jax_ssm._ops.attention.blockwise import attend, over_blocks, precision_for

_MAX_MASK = 2**26  # elements a row. cuDNN takes documents as a dense mask, and blockwise XLA needs none.


def causal_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    index: Array,
    first: Array,
    last: Array,
    plain: bool,
    window: int | None,
    scale: float,
    implementation: Implementation,
) -> Array:
    """Each query sees the keys whose `index` is from its `first` to its `last`.

    Args:
      q: `(b, t, h, p)`.
      k: `(b, c, g, p)`, finite at padding too.
      v: The same.
      index: `(b, c)`, negative at padding.
      first: `(b, t)`, not negative.
      last: `(b, t)`. What a query gives is unspecified, though finite, if this is below `first`.
      plain: Whether the three say no more than causality and `window` do, for all real queries.
      window: The most keys that a query sees.
      scale: Multiplies the scores.
      implementation: Anything but "xla" allows cuDNN.
    """
    arrays = (q, k, v, index, first, last)
    blockwise = functools.partial(_on_shards, scale)
    if implementation == "xla" or not _cudnn_serves(q, k, plain):
        return blockwise(*arrays)
    cudnn = _on_explicit_shards(functools.partial(_cudnn, plain, window, scale), arrays)
    return lax.platform_dependent(*arrays, cuda=cudnn, default=blockwise)


def _seen(index: Array, first: Array, last: Array) -> Array:
    return (index[:, None] >= first[..., None]) & (index[:, None] <= last[..., None])


def _blockwise(*, q: Array, k: Array, v: Array, index: Array, first: Array, last: Array, scale: float) -> Arrays:
    queries, keys, values = (x.astype(at_least_float32(q.dtype)) for x in (q, k, v))

    def block(cut: Callable[..., Array]) -> Array:
        seen = _seen(index, cut(first), cut(last))[:, :, None]
        return attend(cut(queries), keys, values, seen, scale=scale, precision=precision_for(q.dtype))[0]

    return {"out": over_blocks(block, q.shape[1]) if q.size else q}


# It is only ever asked for XLA. The primitive is there to divide it among devices.
_BLOCKWISE = Op("Attention", _blockwise, lambda wanted, **operands: _blockwise(**operands))
_LETTERS = {"q": "bthp", "k": "bcgp", "v": "bcgp", "index": "bc", "first": "bt", "last": "bt"}


def _on_shards(scale: float, *arrays: Array) -> Array:
    operands = {name: (x, letters) for (name, letters), x in zip(_LETTERS.items(), arrays, strict=True)}
    results = {"out": (arrays[0].dtype, "bthp")}
    return run(_BLOCKWISE, operands, results, split="bht", implementation="xla", attributes={"scale": scale})["out"]


def _cudnn_serves(q: Array, k: Array, plain: bool) -> bool:
    (_, t, _, p), c, cards = q.shape, k.shape[1], backend.gpus()
    heads = jax.typeof(q).sharding.spec[2]
    return (
        bool(cards)
        and all(float(card.compute_capability) >= 8 for card in cards)
        and q.dtype in (jnp.bfloat16, jnp.float16)
        and q.size > 0
        and p % 8 == 0
        and p <= 128
        and t > 1
        and (plain or (t % 2 == c % 2 == 0 and t * c <= _MAX_MASK))
        and jax.typeof(q).sharding.spec[1] is None
        and jax.typeof(k).sharding.spec[2] == heads
    )


def _cudnn(plain: bool, window: int | None, scale: float, q: Array, k: Array, v: Array, *ranges: Array) -> Array:
    if plain:
        local = None if window is None or window >= q.shape[1] else (window - 1, 0)
        return jax.nn.dot_product_attention(
            q, k, v, scale=scale, is_causal=True, local_window_size=local, implementation="cudnn"
        )
    seen = _seen(*ranges)
    seen |= ~seen.any(-1, keepdims=True)  # an empty row would give NaN
    causal = q.shape[1] == k.shape[1]  # lets cuDNN skip half of the blocks
    return jax.nn.dot_product_attention(
        q, k, v, mask=seen[:, None], scale=scale, is_causal=causal, implementation="cudnn"
    )


def _on_explicit_shards(f: Callable[..., Array], arrays: tuple[Array, ...]) -> Callable[..., Array]:
    """JAX partitions cuDNN's call on Auto axes only."""
    mesh, spec = sharding.mesh_of(map(jax.typeof, arrays)), jax.typeof(arrays[0]).sharding.spec
    if not mesh.explicit_axes:
        return f
    specs = (spec,) * 3 + (PartitionSpec(spec[0]),) * 3
    mapped = jax.shard_map(f, out_specs=spec, axis_names=set(mesh.explicit_axes), check_vma=False)
    return lambda *xs: mapped(*jax.sharding.reshard(xs, specs))
