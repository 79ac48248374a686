"""The slopes of ALiBi (Press, Smith and Lewis, "Train Short, Test Long")."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jax_ssm._core.checks import Arguments


def alibi_slopes(heads: int, *, max_bias: float = 8.0) -> Float[Array, " heads"]:
    """Each head's slope, in float32, for `softmax` and `decode_attention`.

    If `heads` is a power of two, head `i` gets `2 ** (−max_bias · (i + 1) / heads)`. Otherwise the slopes are those of
    the power of two below, and then every other one of the power of two above.

    Args:
      heads: Static, and at least 1.
      max_bias: Static. The smallest slope is `2 ** −max_bias`.

    Examples:
      >>> import jax_ssm
      >>> jax_ssm.alibi_slopes(3).tolist()
      [0.0625, 0.00390625, 0.25]
    """
    check = Arguments("alibi_slopes")
    count, bias = check.integer("heads", heads, minimum=1), check.real("max_bias", max_bias)
    if not 0 <= bias < np.inf:
        check.fail(f"max_bias is {bias}, but must be finite and at least 0.")
    below = 1 << (count.bit_length() - 1)
    steps = np.concatenate([np.arange(below) + 1, np.arange(count - below) + 0.5])
    return jnp.asarray(2 ** (-bias * steps / below), jnp.float32)
