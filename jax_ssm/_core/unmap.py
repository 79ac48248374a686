"""Removes the axes that `vmap` added, so that an implementation sees only the op's own."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ssm._core.call import Arrays, Types
from jax_ssm._core.signature import Port, Signature

Body = Callable[[Types, Arrays], Arrays]
Unmapper = Callable[[Body, Signature, Sequence[Array]], Sequence[Array]]


def vectorized(body: Body, signature: Signature, xs: Sequence[Array]) -> Sequence[Array]:
    """For `jax.numpy` code, which JAX maps itself."""
    return _then_sum(_vectorize, body, signature, xs, rows="")


def folded(body: Body, signature: Signature, xs: Sequence[Array]) -> Sequence[Array]:
    """For kernels: one call on a larger batch where possible, and otherwise a loop."""
    return _then_sum(_fold, body, signature, xs, rows="b" if "b" in signature.split else "")


def _then_sum(unmap: Unmapper, body: Body, signature: Signature, xs: Sequence[Array], rows: str) -> Sequence[Array]:
    """Computes each result for every mapped element and every one of `rows`, and sums over those that it lacks."""

    def widen(port: Port) -> Port:
        own = port.letters.lstrip(signature.mapped)
        if rows in own:
            return replace(port, letters=signature.mapped + own)
        return replace(port, letters=signature.mapped + rows + own, dtype=np.dtype(np.float32))

    wide = tuple(map(widen, signature.results))
    sums = []
    for y, full, port in zip(unmap(body, replace(signature, results=wide), xs), wide, signature.results, strict=True):
        added = [i for i, c in enumerate(full.letters) if c not in port.letters]
        sums.append((y.sum(added) if added else y).astype(port.dtype))
    return sums


def _apply(body: Body, signature: Signature, xs: Sequence[Array]) -> Sequence[Array]:
    wanted = signature.result_types(xs)
    results = body(wanted, {port.name: x for port, x in zip(signature.operands, xs, strict=True)})
    return [results[name].astype(y.dtype).reshape(y.shape) for name, y in wanted.items()]


def _vectorize(body: Body, signature: Signature, xs: Sequence[Array]) -> Sequence[Array]:
    if not signature.mapped:
        return _apply(body, signature, xs)
    v = signature.mapped[0]
    axes = [0 if v in port.letters else None for port in signature.operands]
    return jax.vmap(lambda *xs: _vectorize(body, signature.without(v), xs), axes)(*xs)


def _fold(body: Body, signature: Signature, xs: Sequence[Array]) -> Sequence[Array]:
    if not signature.mapped:
        return _apply(body, signature, xs)
    v, sizes = signature.mapped[0], signature.sizes(xs)
    inner = signature.without(v)
    if "b" not in signature.split or any(v in p.letters and "b" not in p.letters for p in signature.operands):
        mapped = {i: x for i, x in enumerate(xs) if v in signature.operands[i].letters}
        return lax.map(lambda row: _fold(body, inner, [row.get(i, x) for i, x in enumerate(xs)]), mapped)

    def merge(x: Array, letters: str) -> Array:
        if "b" not in letters:
            return x
        i = letters.removeprefix(v).index("b")
        return lax.collapse(jnp.moveaxis(x if v in letters else lax.broadcast(x, [sizes[v]]), 0, i), i, i + 2)

    def separate(y: Array, i: int) -> Array:
        return jnp.moveaxis(y.reshape(*y.shape[:i], sizes[v], sizes["b"], *y.shape[i + 1 :]), i, 0)

    ys = _fold(body, inner, [merge(x, port.letters) for x, port in zip(xs, signature.operands, strict=True)])
    return [separate(y, port.letters.index("b")) for y, port in zip(ys, inner.results, strict=True)]
