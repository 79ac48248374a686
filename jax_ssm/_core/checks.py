"""Checks a call's arguments while tracing, with messages that name the op, the argument and what would do."""

import numbers
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

_FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))


class Arguments:
    """The checks of one call. Shapes are given as letters, and the first array with a letter sets its size."""

    def __init__(self, op: str, names: Mapping[str, str] | None = None) -> None:
        self.op = op
        self.names = dict(names or {})  # what messages call a letter, where the manual has another name for it
        self.sizes: dict[str, int] = {}
        self.letters: dict[str, str] = {}  # the shape that each argument turned out to have

    def fail(self, message: str, error: type[Exception] = ValueError) -> NoReturn:
        raise error(f"{self.op}: {message}")

    def array(self, name: str, value: Any) -> Array:
        """`value` as a JAX array. Integers that the conversion would wrap to 32 bits are refused."""
        try:
            x = jnp.asarray(value)
        except (TypeError, ValueError, OverflowError) as error:
            if isinstance(error, OverflowError):
                self.fits(name, value, jax.dtypes.canonicalize_dtype(int))
            self.fail(
                f"{name} is of type {type(value).__name__} and holds no array of numbers. Pass an array.", TypeError
            )
        if jnp.issubdtype(x.dtype, jnp.integer):
            self.fits(name, value, x.dtype)
        return x

    def fits(self, name: str, value: Any, dtype: DTypeLike = np.int32) -> None:
        """Checks that `dtype` holds the integers of `value` that are on the host, in NumPy arrays or in Python.

        `array` and `indices` do this. Call it yourself on a value that goes into `jax.jit` first, which would wrap it.
        """
        limits = jnp.iinfo(dtype)
        for number in _extremes(value):
            if not limits.min <= number <= limits.max:
                self.fail(
                    f"{name} holds {number}, which does not fit in {limits.dtype}. "
                    f"Use values from {limits.min} to {limits.max}."
                )

    def shaped(self, name: str, x: Array, *shapes: str) -> Array:
        """Checks that `x` has one of `shapes`, if any are given."""
        for letters in shapes:
            sizes = dict(self.sizes)
            if len(letters) == x.ndim and tuple(map(sizes.setdefault, letters, x.shape)) == x.shape:
                self.sizes, self.letters[name] = sizes, letters
                return x
        if shapes:
            self.fail(f"{name} has shape {x.shape}, but must be {' or '.join(map(self._describe, shapes))}.")
        return x

    def floating(self, name: str, value: Any, *shapes: str) -> Array:
        x = self.array(name, value)
        if x.dtype not in _FLOATS:
            self.fail(f"{name} has dtype {x.dtype}. Cast it to float32, bfloat16 or float16.", TypeError)
        return self.shaped(name, x, *shapes)

    def optional(self, name: str, value: Any, *shapes: str) -> Array | None:
        """A floating array, or None."""
        return None if value is None else self.floating(name, value, *shapes)

    def boolean(self, name: str, value: Any, *shapes: str) -> Array:
        x = self.array(name, value)
        if x.dtype != np.bool_:
            self.fail(f"{name} has dtype {x.dtype}, but must be boolean. Pass {name} != 0.", TypeError)
        return self.shaped(name, x, *shapes)

    def indices(self, name: str, value: Any, *shapes: str) -> Array:
        """An integer array, as int32.

        A value that does not fit is refused if it is on the host. In a JAX array, which may be traced, it saturates,
        and so stays out of range.
        """
        self.fits(name, value)
        x = self.array(name, value)
        if not jnp.issubdtype(x.dtype, jnp.integer):
            self.fail(f"{name} has dtype {x.dtype}. Cast it to int32.", TypeError)
        if not np.can_cast(x.dtype, np.int32):
            limits = np.iinfo(np.int32)
            x = x.clip(x.dtype.type(max(limits.min, np.iinfo(x.dtype).min)), x.dtype.type(limits.max))
        return self.shaped(name, x.astype(np.int32), *shapes)

    def segment_ids(self, value: Any, *shapes: str) -> Array:
        """Signed integers. They keep their width, because saturating would join segments."""
        ids = self.array("segment_ids", value)
        if not jnp.issubdtype(ids.dtype, jnp.signedinteger):
            self.fail(
                f"segment_ids has dtype {ids.dtype}, but must be signed integers, negative for padding. "
                "For a mask of the real tokens, pass mask.astype(jnp.int32) - 1.",
                TypeError,
            )
        return self.shaped("segment_ids", ids, *shapes)

    def floating_dtype(self, name: str, value: Any) -> np.dtype:
        with suppress(TypeError):
            if jnp.issubdtype(dtype := jnp.dtype(value), jnp.floating):
                return dtype
        self.fail(f"{name} is {value!r}. Pass a floating dtype, such as 'float32' or 'bfloat16'.", TypeError)

    def flag(self, name: str, value: Any) -> bool:
        return bool(self._static(name, value, (bool, np.bool_), "True or False"))

    def integer(self, name: str, value: Any, *, minimum: int = 0) -> int:
        if self._static(name, value, numbers.Integral, "an integer") < minimum:
            self.fail(f"{name} is {value}, but must be at least {minimum}.")
        return int(value)

    def real(self, name: str, value: Any) -> float:
        if isinstance(value, np.ndarray | Array) and not isinstance(value, jax.core.Tracer) and value.ndim == 0:
            value = value.item()
        return float(self._static(name, value, numbers.Real, "a number"))

    def groups(self, name: str, *, of: str, unit: str = "heads") -> None:
        """Checks that the `g` groups of argument `name` divide the `h` heads of argument `of`."""
        groups, heads = self.sizes["g"], self.sizes["h"]
        if groups == 0 or heads % groups:
            divisors = [str(i) for i in range(1, heads + 1) if heads % i == 0][:8]
            choices = " or ".join(filter(None, [", ".join(divisors[:-1]), *divisors[-1:]]))
            self.fail(f"{name} has {groups} groups, which does not divide the {heads} {unit} of {of}. Use {choices}.")

    def nonempty(self, name: str, letters: str) -> None:
        """Checks that these axes of argument `name` have elements."""
        for letter in letters:
            if self.sizes[letter] == 0:
                axis = self.names.get(letter, letter)
                self.fail(f"{name} is {self._describe(self.letters[name])}, but {axis} must be at least 1.")

    def _static(self, name: str, value: Any, kind: Any, wanted: str) -> Any:
        if isinstance(value, jax.core.Tracer):
            self.fail(f"{name} is traced, but must be static. Close over it, or list it in static_argnames.", TypeError)
        if not isinstance(value, kind):
            self.fail(f"{name} is {value!r}, but must be {wanted}.", TypeError)
        return value

    def _describe(self, letters: str) -> str:
        def join(items: Any) -> str:
            return f"({', '.join(items)}{',' if len(letters) == 1 else ''})"

        names = [self.names.get(c, c) for c in letters]
        known = join(str(self.sizes.get(c, name)) for c, name in zip(letters, names, strict=True))
        return known if known == join(names) else f"{join(names)} = {known}"


def _extremes(value: Any) -> Iterator[int]:
    """The Python integers in `value`, and the least and greatest of each array of integers that is not JAX's."""
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, int):
            yield leaf
        elif not isinstance(leaf, Array) and (x := np.asarray(leaf)).dtype.kind in "iu" and x.size:
            yield from (int(x.min()), int(x.max()))
