"""An input that the kernel rescales as it reads."""

from dataclasses import KW_ONLY, dataclass, field

import jax
from jax.typing import ArrayLike, DTypeLike


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Affine:
    """Stands for `(value · scale + bias) · gain` as `q`, `k` or `v`, computed in float32. A pytree.

    Attributes:
      value: `(b, t, heads, p)`, floating or int8.
      scale: A scalar, such as an int8 projection's.
      bias: `(heads, p)`.
      gain: Broadcasts to `(b, 1, heads, p)`, such as each request's IA³ vector. With `offsets`, `b` is `s`.
      dtype: What the result is rounded to and counts as: by default that of `value`, or bfloat16 for int8. Static.
    """

    value: ArrayLike
    _: KW_ONLY
    scale: ArrayLike | None = None
    bias: ArrayLike | None = None
    gain: ArrayLike | None = None
    dtype: DTypeLike | None = field(default=None, metadata={"static": True})
