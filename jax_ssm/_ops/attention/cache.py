"""The cache of keys and values."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int, Shaped

from jax_ssm._core.call import Arrays, Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._ops.attention import cuda, xla
from jax_ssm._ops.attention.affine import Affine
from jax_ssm._ops.attention.operands import FLOATS, Operands
from jax_ssm._ops.attention.rope import Rope

APPEND = Op("KVCache.append", xla.forward, cuda.forward)
_EIGHT_BITS = tuple(map(np.dtype, (jnp.int8, jnp.float8_e4m3fn)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """The keys and values that each row has stored. A pytree, which calls update in place when it is donated.

    A token's index is the number of tokens that its row held before it. Index `j` lives in cell `j` of the row's `c`.

    Attributes:
      keys: `(b, c, g, p)`, or with `table` a pool `(pages, page_size, g, p)`. Floating, int8 or float8_e4m3fn.
      values: The same.
      lengths: `(b,)`: all tokens ever appended. Lowering it rolls a cache back, but not a ring that has wrapped.
      ring: Whether index `j` lives in cell `j % c`, so that the last `c` tokens are kept. Static.
      table: `(b, c / page_size)`: cell `j` lives in page `table[row, j // page_size]`.
      key_scale: In an 8-bit cache, a cell holds `k / key_scale`, rounded and saturated. Broadcasts to `(g,)`.
      value_scale: The same for `v`.

    Examples:
      >>> import jax.numpy as jnp, jax_ssm
      >>> k = jnp.ones((2, 3, 1, 8))
      >>> jax_ssm.KVCache.zeros(2, 16, 1, 8).append(k, k, lengths=jnp.array([3, 1])).lengths.tolist()
      [3, 1]
    """

    keys: Shaped[Array, "_ _ g p"]
    values: Shaped[Array, "_ _ g p"]
    lengths: Int[Array, " b"]
    _: KW_ONLY
    ring: bool = field(default=False, metadata={"static": True})
    table: Int[Array, "b _"] | None = None
    key_scale: ArrayLike | None = None
    value_scale: ArrayLike | None = None

    @classmethod
    def zeros(
        cls,
        batch: int,
        capacity: int,
        groups: int,
        head_dim: int,
        dtype: DTypeLike = jnp.bfloat16,
        *,
        ring: bool = False,
        key_scale: ArrayLike | None = None,
        value_scale: ArrayLike | None = None,
    ) -> "KVCache":
        """An empty cache of `capacity` cells a row."""
        check = Arguments("KVCache.zeros")
        rows = check.integer("batch", batch)
        shape = (rows, *_sizes(check, capacity=capacity, groups=groups, head_dim=head_dim))
        return cls(**_empty(check, rows, shape, dtype, key_scale, value_scale), ring=check.flag("ring", ring))

    @classmethod
    def paged(
        cls,
        table: Int[ArrayLike, "b _"],
        pages: int,
        page_size: int,
        groups: int,
        head_dim: int,
        dtype: DTypeLike = jnp.bfloat16,
        *,
        key_scale: ArrayLike | None = None,
        value_scale: ArrayLike | None = None,
    ) -> "KVCache":
        """An empty pool of `pages`, of which `table` lists each row's. Rows may share pages that they only read."""
        check = Arguments("KVCache.paged", {"j": "pages of a row"})
        ids = check.indices("table", table, "bj")
        shape = _sizes(check, pages=pages, page_size=page_size, groups=groups, head_dim=head_dim)
        return cls(**_empty(check, len(ids), shape, dtype, key_scale, value_scale), table=ids)

    def append(
        self,
        k: Float[ArrayLike, "b t g p"] | Affine,
        v: Float[ArrayLike, "b t g p"] | Affine,
        *,
        lengths: Int[ArrayLike, " b"] | None = None,
        offsets: Int[ArrayLike, " s+1"] | None = None,
        rope: Rope | None = None,
        positions: Int[ArrayLike, "b t"] | None = None,
        implementation: Implementation = None,
    ) -> "KVCache":
        """Stores tokens as `decode_attention` would, without attending: an encoder's memory, or a prefix prompt."""
        operands = Operands(APPEND, offsets)
        operands.add_input("k", k, "g")
        operands.add_input("v", v, "g")
        add_cache(operands, self)
        operands.add_tokens(lengths, rope, positions)
        return updated(self, operands.bind({}, "g", implementation))


def add_cache(operands: Operands, cache: KVCache) -> None:
    """Checks the cache against the inputs that `operands` already has, and adds its arrays."""
    check, rows = operands.check, operands.rows
    letters = rows + "cgp" if cache.table is None else "negp"
    keys, values = check.array("cache.keys", cache.keys), check.array("cache.values", cache.values)
    _check_dtype(check, keys.dtype, cache.key_scale, cache.value_scale)
    if values.dtype != keys.dtype:
        check.fail(f"cache.keys is {keys.dtype} and cache.values {values.dtype}. Use one dtype.", TypeError)
    operands.add("keys", check.shaped("cache.keys", keys, letters), letters)
    operands.add("values", check.shaped("cache.values", values, letters), letters)
    check.nonempty("cache.keys", letters.removeprefix(rows))
    operands.add("past", check.indices("cache.lengths", cache.lengths, rows), rows)
    operands.static["ring"] = check.flag("cache.ring", cache.ring)
    if cache.table is not None:
        if cache.ring:
            check.fail("the cache has both ring=True and a table. Drop one; a paged cache takes window instead.")
        operands.add("table", check.indices("cache.table", cache.table, rows + "j"), rows + "j")
        check.nonempty("cache.table", "j")
        check.sizes["c"] = check.sizes["j"] * check.sizes["e"]
    operands.add_factor("key_scale", cache.key_scale, "g", "cache.key_scale")
    operands.add_factor("value_scale", cache.value_scale, "g", "cache.value_scale")


def updated(cache: KVCache, ys: Arrays) -> KVCache:
    """The cache after the call that returned `ys`."""
    return replace(cache, keys=ys["keys"], values=ys["values"], lengths=ys["past"]) if "keys" in ys else cache


def _check_dtype(check: Arguments, dtype: np.dtype, key_scale: Any, value_scale: Any) -> None:
    if dtype not in FLOATS + _EIGHT_BITS:
        check.fail(f"the cache has dtype {dtype}. Use float32, bfloat16, float16, int8 or float8_e4m3fn.", TypeError)
    if dtype in FLOATS and (key_scale is not None or value_scale is not None):
        check.fail(f"the cache is {dtype} and has a key_scale or value_scale. Drop it, or use int8 or float8_e4m3fn.")


def _sizes(check: Arguments, **sizes: int) -> tuple[int, ...]:
    return tuple(check.integer(name, size, minimum=1) for name, size in sizes.items())


def _empty(
    check: Arguments, rows: int, shape: tuple[int, ...], dtype: DTypeLike, key_scale: Any, value_scale: Any
) -> dict[str, Any]:
    """Each array is a buffer of its own, because one cannot be donated twice."""
    _check_dtype(check, jnp.dtype(dtype), key_scale, value_scale)
    return {
        "keys": jnp.zeros(shape, dtype),
        "values": jnp.zeros(shape, dtype),
        "lengths": jnp.zeros(rows, jnp.int32),
        "key_scale": None if key_scale is None else jnp.array(key_scale, jnp.float32),
        "value_scale": None if value_scale is None else jnp.array(value_scale, jnp.float32),
    }
