"""Checks the arguments that `decode_attention` and `KVCache.append` share, and binds them to the primitive."""

import dataclasses
import numbers
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ssm._core.call import Arrays, Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.primitive import Results, run
from jax_ssm._core.sharding import varying
from jax_ssm._ops.attention import cuda, xla
from jax_ssm._ops.attention.affine import Affine
from jax_ssm._ops.attention.rope import Rope, check_rope
from jax_ssm._ops.attention.settings import Settings

if TYPE_CHECKING:
    from jax_ssm._ops.attention.cache import KVCache

_EIGHT_BITS = tuple(map(np.dtype, (jnp.int8, jnp.float8_e4m3fn)))
_FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))


class Operands:
    """The arrays of one call with their letters, and its static settings, gathered as they are checked."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.check = Arguments(op.name, {"n": "pages", "e": "page_size", "j": "pages of a row"})
        self.arrays: dict[str, tuple[Array, str]] = {}
        self.static: dict[str, Any] = {}

    def add(self, name: str, x: Array | None, letters: str) -> None:
        if x is not None:
            self.arrays[name] = (x, letters)

    def add_broadcast(self, name: str, x: Array, letters: str, label: str | None = None) -> None:
        """Adds an array that broadcasts to `letters`, without copying it."""
        target = tuple(self.check.sizes.get(letter, 1) for letter in letters)
        shape = (1,) * (len(letters) - x.ndim) + x.shape
        if len(shape) != len(target) or any(size not in (1, full) for size, full in zip(shape, target, strict=True)):
            wanted = f"broadcast to ({', '.join(letters)}) = {target}" if letters else "be a scalar"
            self.check.fail(f"{label or name} has shape {x.shape}, but must {wanted}.")
        own = "".join("1" if size == 1 else letter for size, letter in zip(shape, letters, strict=True))
        self.add(name, jnp.expand_dims(x, range(len(shape) - x.ndim)), own)

    def add_factor(self, name: str, value: Any, letters: str, label: str | None = None) -> None:
        """Adds a number or a floating array that broadcasts to `letters`, unless it is None."""
        if value is not None:
            number = np.float32(float(value)) if isinstance(value, numbers.Real) else value
            self.add_broadcast(name, self.check.floating(label or name, number), letters, label)

    def add_input(self, name: str, value: Any, heads: str) -> None:
        """Adds `q`, `k` or `v`, which may be an `Affine`."""
        check, letters = self.check, f"bt{heads}p"
        if not isinstance(value, Affine):
            value = Affine(check.floating(name, value))
        x = check.array(name, value.value)
        self.add(name, check.shaped(name, x if x.dtype == np.int8 else check.floating(name, x), letters), letters)
        check.nonempty(name, heads + "p")
        default = jnp.bfloat16 if x.dtype == np.int8 else x.dtype
        self.static[f"{name}_dtype"] = dtype = np.dtype(default if value.dtype is None else value.dtype)
        if dtype not in _FLOATS:
            check.fail(f"{name}.dtype is {dtype}. Use float32, bfloat16 or float16.", TypeError)
        self.add_factor(f"{name}_scale", value.scale, "", f"{name}.scale")
        self.add_factor(f"{name}_bias", value.bias, f"{heads}p", f"{name}.bias")
        self.add_factor(f"{name}_gain", value.gain, f"b1{heads}p", f"{name}.gain")

    def add_cache(self, cache: "KVCache") -> None:
        check = self.check
        letters = "bcgp" if cache.table is None else "negp"
        keys, values = check.array("cache.keys", cache.keys), check.array("cache.values", cache.values)
        check_cache_dtype(check, keys.dtype, cache.key_scale, cache.value_scale)
        if values.dtype != keys.dtype:
            check.fail(f"cache.keys is {keys.dtype} and cache.values {values.dtype}. Use one dtype.", TypeError)
        self.add("keys", check.shaped("cache.keys", keys, letters), letters)
        self.add("values", check.shaped("cache.values", values, letters), letters)
        check.nonempty("cache.keys", letters.removeprefix("b"))
        self.add("past", check.indices("cache.lengths", cache.lengths, "b"), "b")
        self.static["ring"] = check.flag("cache.ring", cache.ring)
        if cache.table is not None:
            if cache.ring:
                check.fail("the cache has both ring=True and a table. Drop one; a paged cache takes window instead.")
            self.add("table", check.indices("cache.table", cache.table, "bj"), "bj")
            check.nonempty("cache.table", "j")
            check.sizes["c"] = check.sizes["j"] * check.sizes["e"]
        self.add_factor("key_scale", cache.key_scale, "g", "cache.key_scale")
        self.add_factor("value_scale", cache.value_scale, "g", "cache.value_scale")

    def add_tokens(self, lengths: Any, rope: Rope | None, positions: Any) -> None:
        """Adds what says which new tokens are real, and where they are."""
        check = self.check
        if lengths is not None:
            self.add("lengths", check.indices("lengths", lengths, "b"), "b")
        if rope is not None:
            for name, x in check_rope(check, rope).items():
                self.add(name, x, "mr"[-x.ndim :])
            self.static |= {"interleaved": bool(rope.interleaved), "rope_scale": float(rope.scale)}
        if positions is not None:
            if rope is None:
                check.fail("positions is given, but only rope uses it. Pass rope too, or drop positions.")
            self.add("positions", check.indices("positions", positions, "bt"), "bt")

    def bind(
        self, cache: "KVCache", results: Results, heads: str, implementation: Implementation
    ) -> tuple[Arrays, "KVCache"]:
        """Runs the op, split on the letter `heads`. Returns `results`, and the cache after the append, if any."""
        stored = ("keys", "values", "past") if "k" in self.arrays else ()
        settings = Settings(**self.static)
        no_gradient = None
        if self.arrays["keys"][0].dtype in _EIGHT_BITS or "out_scale" in self.arrays:
            no_gradient = "an 8-bit cache or out_scale rounds, and has no gradient. Use floating types to train."
        ys = run(
            self.op,
            self.arrays,
            {**results, **{name: (self.arrays[name][0].dtype, self.arrays[name][1]) for name in stored}},
            split=heads if "table" in self.arrays else "b" + heads,
            implementation=implementation,
            attributes={"settings": settings},
            sizes={"c": self.check.sizes["c"]},
            runs={"b": settings.beam_width},
            shared=stored,
            obstacle=cuda.obstacle(self.check.sizes, settings),
            no_gradient=no_gradient,
        )
        if stored:
            cache = dataclasses.replace(cache, keys=ys["keys"], values=ys["values"], lengths=self._total(ys["past"]))
        return ys, cache

    def _total(self, counted: Array) -> Array:
        """The new lengths. In a `shard_map` that splits heads, the op's own count is typed as differing among them."""
        counts: Arrays = {name: self.arrays[name][0] for name in ("past", "lengths") if name in self.arrays}
        if varying([jax.typeof(counted)]) == varying(map(jax.typeof, counts.values())):
            return counted
        past, count = xla.count_tokens(counts, self.check.sizes["t"])
        return past + count


def check_cache_dtype(check: Arguments, dtype: np.dtype, key_scale: Any, value_scale: Any) -> None:
    if dtype not in _FLOATS + _EIGHT_BITS:
        check.fail(f"the cache has dtype {dtype}. Use float32, bfloat16, float16, int8 or float8_e4m3fn.", TypeError)
    if dtype in _FLOATS and (key_scale is not None or value_scale is not None):
        check.fail(f"the cache is {dtype} and has a key_scale or value_scale. Drop it, or use int8 or float8_e4m3fn.")
