"""Checks the arguments that `decode_attention` and `KVCache.append` share, and binds them to the primitive."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ssm._core.call import Arrays, Implementation, Op
from jax_ssm._core.checks import Arguments
from jax_ssm._core.primitive import Results, run
from jax_ssm._core.sharding import gathered, varying
from jax_ssm._ops.attention import cuda
from jax_ssm._ops.attention.affine import Affine
from jax_ssm._ops.attention.rope import Rope, check_rope
from jax_ssm._ops.attention.settings import Settings
from jax_ssm._ops.attention.tokens import clip_offsets, rows_of

FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))


class Operands:
    """The arrays of one call with their letters, and its static settings, gathered as they are checked."""

    def __init__(self, op: Op, offsets: Any) -> None:
        self.op = op
        self.check = Arguments(op.name, {"n": "pages", "e": "page_size", "j": "pages of a row"})
        self.offsets = None if offsets is None else self.check.indices("offsets", offsets)
        self.rows = "b" if offsets is None else "s"  # the letter of the cache's rows
        self.arrays: dict[str, tuple[Array, str]] = {}
        self.static: dict[str, Any] = {}
        if self.offsets is not None:
            if self.offsets.ndim != 1 or self.offsets.size == 0:
                self.check.fail(f"offsets has shape {self.offsets.shape}, but must be (s + 1,) for s requests.")
            self.check.sizes["s"] = self.offsets.size - 1

    def refuse_with_offsets(self, **options: Any) -> None:
        for name, value in options.items():
            if self.offsets is not None and value is not None:
                self.check.fail(f"{name} does not work with offsets. Drop it, or give each request a row and lengths.")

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
        if self.offsets is not None and len(x) != 1:
            check.fail(f"offsets needs a batch of 1, but {name} has {len(x)} rows. Join them, or use lengths.")
        default = jnp.bfloat16 if x.dtype == np.int8 else x.dtype
        self.static[f"{name}_dtype"] = dtype = np.dtype(default if value.dtype is None else value.dtype)
        if dtype not in FLOATS:
            check.fail(f"{name}.dtype is {dtype}. Use float32, bfloat16 or float16.", TypeError)
        self.add_factor(f"{name}_scale", value.scale, "", f"{name}.scale")
        self.add_factor(f"{name}_bias", value.bias, f"{heads}p", f"{name}.bias")
        self.add_factor(f"{name}_gain", value.gain, f"{self.rows}1{heads}p", f"{name}.gain")

    def add_tokens(self, lengths: Any, rope: Rope | None, positions: Any) -> None:
        """Adds what says which new tokens are real, and where they are."""
        check = self.check
        self.refuse_with_offsets(lengths=lengths)
        if self.offsets is not None:
            self.add("offsets", clip_offsets(gathered(self.offsets, 0), check.sizes["t"]), "o")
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

    def bind(self, results: Results, heads: str, implementation: Implementation) -> Arrays:
        """Runs the op, split on the letter `heads`. Returns `results`, and after an append `keys`, `values`, `past`."""
        stored = ("keys", "values", "past") if "k" in self.arrays else ()
        settings = Settings(**self.static)
        no_gradient = None
        if self.arrays["keys"][0].dtype.itemsize == 1 or "out_scale" in self.arrays:
            no_gradient = "an 8-bit cache or out_scale rounds, and has no gradient. Use floating types to train."
        ys = run(
            self.op,
            self.arrays,
            {**results, **{name: (self.arrays[name][0].dtype, self.arrays[name][1]) for name in stored}},
            split=heads if "table" in self.arrays or "offsets" in self.arrays else "b" + heads,
            implementation=implementation,
            attributes={"settings": settings},
            sizes={"c": self.check.sizes["c"]},
            runs={"b": settings.beam_width},
            shared=stored,
            obstacle=cuda.obstacle(self.check.sizes, settings),
            no_gradient=no_gradient,
        )
        return ys | {"past": self._total(ys["past"])} if stored else ys

    def _total(self, counted: Array) -> Array:
        """The new lengths. In a `shard_map` that splits heads, the op's own count is typed as differing among them."""
        counts: Arrays = {name: self.arrays[name][0] for name in ("past", "lengths", "offsets") if name in self.arrays}
        if varying([jax.typeof(counted)]) == varying(map(jax.typeof, counts.values())):
            return counted
        rows = rows_of(counts, self.check.sizes["t"])
        return rows.past + rows.count
