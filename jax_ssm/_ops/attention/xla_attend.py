"""Attention to a cache in `jax.numpy`. It reads only the keys that are there, whatever the cache's capacity.

Its loops run as often as the traced lengths say, and JAX cannot differentiate such a loop in reverse. So derivatives
come from the same code with static bounds, which cover all that the cache could hold.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jax_ssm._core.call import Arrays
from jax_ssm._core.dtypes import at_least_float32
from jax_ssm._core.precision import precision_for
from jax_ssm._ops.attention.blockwise import Partial, over_blocks, partial_attention
from jax_ssm._ops.attention.settings import Settings
from jax_ssm._ops.attention.tokens import capacity, places, rows_of, run_at

_KEYS = 256  # that one turn of the loop over keys takes
_PACKED_QUERIES = 64  # the tokens of one request that one turn of the loop over a packed row takes


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attend_to_cache(settings: Settings, operands: Arrays) -> Arrays:
    """Returns "out", and "weights" if they are wanted, in float32 or wider.

    `q` has had its `Affine` and RoPE. The new tokens are in the cache, or else in "fresh_keys" and "fresh_values".
    """
    return _Attention(settings, operands, static=settings.return_weights).run()


@functools.partial(attend_to_cache.defjvp, symbolic_zeros=True)
def _attend_to_cache_jvp(settings: Settings, primals: tuple[Arrays], tangents: tuple[Arrays]) -> Any:
    (operands,), moving = primals, {name: x for name, x in tangents[0].items() if not isinstance(x, SymbolicZero)}
    point = {name: operands[name] for name in moving}
    return jax.jvp(lambda xs: _Attention(settings, operands | xs, static=True).run(), (point,), (moving,))


@dataclass(frozen=True)
class _Queries:
    """A block of `t` consecutive new tokens from each of `n` rows of the cache."""

    q: Array  # (n, t, h, p)
    row: Array  # (n, 1)
    token: Array  # (n, t) or (1, t): counted from the row's first new token
    mask: Array | None = None  # broadcasts to (n, h, t, c)
    bias: Array | None = None  # the same


class _Attention:
    def __init__(self, settings: Settings, operands: Arrays, *, static: bool) -> None:
        self.settings, self.operands, self.static = settings, operands, static
        self.q, self.c = operands["q"], capacity(operands)
        self.rows = rows_of(operands, self.q.shape[1])
        self.wide = at_least_float32(self.q.dtype)

    def run(self) -> Arrays:
        if "offsets" in self.operands:
            return {"out": self._packed()[None]}
        b, t = self.q.shape[:2]

        def block(cut: Callable[..., Array]) -> Arrays:
            by_cell = {name: cut(self.operands[name], 2) for name in ("mask", "bias") if name in self.operands}
            return self._block(_Queries(cut(self.q), places(b)[:, None], cut(places(t)[None]), **by_cell))

        return {name: y.swapaxes(1, 2) if name == "weights" else y for name, y in over_blocks(block, t).items()}

    def _packed(self) -> Array:
        """Serves the requests of one token as one batch, and then the longer ones a block of tokens at a time."""
        first, count, (_, t, h, p) = self.rows.first, self.rows.count, self.q.shape
        s, size = len(count), min(t, _PACKED_QUERIES)

        def attend(row: Array, token: Array) -> tuple[Array, Array]:
            """The tokens' places in the packed row, which are past its end for padding, and their outputs."""
            place = jnp.where(token < count[row], first[row] + token, t)
            return place, self._block(_Queries(self.q[0].take(place, axis=0, mode="clip"), row, token))["out"]

        place, y = attend(places(s)[:, None], jnp.where(count == 1, 0, count)[:, None])
        out = jnp.zeros((t, h, p), self.wide).at[place].add(y, mode="drop")
        if t == 1:
            return out
        blocks = jnp.where(count > 1, -(-count // size), 0)
        ends = jnp.cumsum(blocks, dtype=jnp.int32)

        def add_block(i: Array, out: Array) -> Array:
            row = run_at(ends, i)
            start = jnp.where(i < ends[-1], (i - ends[row] + blocks[row]) * size, count[row])
            place, y = jax.checkpoint(attend)(row.reshape(1, 1), start + places(size)[None])
            return out.at[place].add(y, mode="drop")

        if self.static:
            return lax.scan(lambda out, i: (add_block(i, out), None), out, places(min(t // 2, t // size + s)))[0]
        return lax.fori_loop(jnp.int32(0), ends[-1], add_block, out)

    def _block(self, queries: _Queries) -> Arrays:
        settings, operands, c, (n, t, h, _) = self.settings, self.operands, self.c, queries.q.shape
        past, appends, reach = self.rows.past[queries.row], "k" in operands, min(settings.window or c, c)
        real, index = queries.token < self.rows.count[queries.row], past + queries.token
        active = real[..., None] & operands.get("head_mask", jnp.ones((1, 1), bool))[:, None]
        overrun = active & (index >= c)[..., None] & (appends and not settings.ring)

        # Each query sees the indices from `low` up to `high`. Those of a whole block are at most `most`, from `start`.
        if appends:
            low, high, most = index + 1 - reach, index + 1, reach + t - 1
        else:
            low, high, most = past - c if settings.ring else jnp.zeros_like(past), past, c
        if not settings.ring:
            high, most = jnp.minimum(high, c), min(most, c)
        start = jnp.maximum(low[:, :1], 0)
        size = jnp.where(real, high, 0).max(1, keepdims=True) - start

        def some_keys(column: Array) -> tuple[Partial, Array]:
            key = start + jnp.where(column < size, column, 0)
            seen = (column < size)[:, None] & (key[:, None] >= low[..., None]) & (key[:, None] < high[..., None])
            return self._partial(queries, index, key, seen[:, :, None] & (active & ~overrun)[..., None])

        sinks = operands["sinks"].astype(self.wide)[None, None, :, None] if "sinks" in operands else None
        whole = Partial.empty(queries.q.shape, self.wide, sinks)
        if not self.static and most > _KEYS:
            turns = -(-size.max() // _KEYS)
            whole = lax.fori_loop(
                jnp.int32(0), turns, lambda i, x: x.merge(some_keys(i * _KEYS + places(_KEYS)[None])[0]), whole
            )
        else:
            part, weights = some_keys(places(most)[None])
            whole = whole.merge(part)
        results = {"out": whole.normalize(whole.sums)}
        if settings.return_weights:
            cells = (places(n)[:, None], slice(None), slice(None), (start + places(most)[None]) % c)
            by_cell = jnp.zeros((n, t, h, c), self.wide).at[cells].add(jnp.moveaxis(weights, 3, 1))
            results["weights"] = whole.normalize(by_cell * part.factor(whole))
        return {name: jnp.where(overrun[..., None], jnp.nan, y) for name, y in results.items()}

    def _partial(self, queries: _Queries, index: Array, key: Array, seen: Array) -> tuple[Partial, Array]:
        """Attends to the keys of the indices `key` `(n, columns)`. `seen` broadcasts to `(n, t, h, columns)`."""

        def by_column(x: Array) -> Array:
            """From `(n, h, t, c)` to `(n, t, h, columns)`."""
            x = jnp.broadcast_to(x, (len(key), *x.shape[1:])).swapaxes(1, 2)
            return x if x.shape[3] == 1 else jnp.take_along_axis(x, key[:, None, None] % self.c, axis=3)

        keys, values, lost = self._read(queries.row, key)
        bias = jnp.where(lost, jnp.nan, 0).astype(self.wide)[:, None, None]
        if queries.bias is not None:
            bias += by_column(queries.bias).astype(self.wide)
        if "slopes" in self.operands:
            distance = (key[:, None] - index[..., None]).astype(self.wide)
            bias += self.operands["slopes"].astype(self.wide)[None, None, :, None] * distance[:, :, None]
        return partial_attention(
            queries.q.astype(self.wide),
            keys,
            values,
            seen if queries.mask is None else seen & by_column(queries.mask),
            scale=self.settings.scale,
            precision=precision_for(self.q.dtype),
            softcap=self.settings.softcap,
            bias=bias,
        )

    def _read(self, row: Array, index: Array) -> tuple[Array, Array, Array]:
        """The keys and the values at `index` in each row, and whether their page is outside the pool."""
        operands, (pages, page_size) = self.operands, self.operands["keys"].shape[:2]
        cell, new = index % self.c, index - self.rows.past[row]
        source = row
        if "beams" in operands:
            width = self.settings.beam_width
            source = jnp.where(new < 0, row // width * width + operands["beams"][row, cell].clip(0, width - 1), row)
        page = operands["table"][source, cell // page_size] if "table" in operands else source
        lost = (page < 0) | (page >= pages)

        def read(name: str) -> Array:
            # On a CPU, XLA gathers bfloat16 as float32. The barrier keeps it from converting the whole cache first.
            x = lax.optimization_barrier((operands[f"{name}s"], index))[0][jnp.where(lost, 0, page), cell % page_size]
            if (fresh := operands.get(f"fresh_{name}s")) is not None:
                place = self.rows.first[row] + new
                x = jnp.where((new < 0)[..., None, None], x, lax.collapse(fresh, 0, 2).take(place, axis=0, mode="clip"))
            x = x.astype(self.wide)
            if "table" in operands:  # page 0 may hold NaN, which a weight of 0 would not hide
                x = jnp.where(lost[..., None, None], 0, x)
            if f"{name}_scale" in operands:
                x *= operands[f"{name}_scale"].astype(self.wide)[None, None, :, None]
            return lax.dynamic_index_in_dim(x, operands["own_group"], 2) if "own_group" in operands else x

        return read("key"), read("value"), lost
