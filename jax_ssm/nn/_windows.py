"""The convolution of a layer with heads, whose state `(m, k - 1, h, p + 2n)` holds three windows of `causal_conv1d`.

The three parts are a head's own input and two that its group shares: `x`, `B` and `C`, or `v`, `k` and `q`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jax_ssm._ops.conv.api import causal_conv1d
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._convolution import Convolution
from jax_ssm.nn._mesh import Role, place
from jax_ssm.nn._pool import read_rows, write_rows
from jax_ssm.nn._projection import Settings

_ROLES: tuple[Role, ...] = (None, None, "tensor", None)


@dataclass(frozen=True)
class Windows:
    """The sizes of the three parts.

    Attributes:
      copies: The tensor shards that share each group.
    """

    p: int
    n: int
    groups: int
    copies: int
    settings: Settings

    def convolve(
        self, convolutions: Sequence[Convolution], parts: Sequence[Array], state: Array | None, batch: Batch
    ) -> tuple[list[Array], Array | None]:
        """The parts by head after their convolutions and SiLU, and the new state."""
        operands = [(x, *convolution.arrays()) for x, convolution in zip(parts, convolutions, strict=True)]
        windows: Sequence[Array | None] = (None, None, None)
        if state is not None:
            rows, state = read_rows(state, _ROLES, batch, self.settings.mesh_axes)
            windows = self._split(rows)
            if self.copies > 1:
                operands[1:] = jax.tree.map(self._group_for_each_shard, operands[1:])
        options = {name: value for name, value in batch.sequence_options().items() if name != "slots"}
        options |= {"activation": "silu", "implementation": self.settings.implementation}
        outputs, finals = zip(
            *(causal_conv1d(*each, state=window, **options) for each, window in zip(operands, windows, strict=True)),
            strict=True,
        )
        named = [checkpoint_name(y, "causal_conv1d") for y in outputs]
        if state is not None:
            state = write_rows(state, _join(*self.by_head(finals)), _ROLES, batch, self.settings.mesh_axes)
        return self.by_head(named), state

    def by_head(self, parts: Sequence[Array]) -> list[Array]:
        """Splits the last axis of the first part into heads, and those of the others into groups."""
        sizes = (self.p, self.n, self.n)
        return [x.reshape(*x.shape[:-1], x.shape[-1] // size, size) for x, size in zip(parts, sizes, strict=True)]

    def weights(self, convolutions: Sequence[Convolution]) -> dict[str, Any]:
        """The keywords that give the convolutions to a fused step."""
        kernels, biases = zip(*(convolution.arrays() for convolution in convolutions), strict=True)
        return {
            "conv_kernels": self.by_head(kernels),
            "conv_biases": None if biases[0] is None else self.by_head(biases),
        }

    def _split(self, rows: Array) -> list[Array]:
        """The three windows, each `(m, k - 1, channels)`. A group's are the copies of its first head on each shard."""
        (m, j, h, width), groups = rows.shape, self.groups * self.copies
        shared = rows.reshape(m, j, groups, h // groups, width)[:, :, :, 0, self.p :]
        parts = (rows[..., : self.p], *jnp.split(shared, 2, -1))
        return [part.reshape(m, j, part.shape[2] * part.shape[3]) for part in parts]

    def _group_for_each_shard(self, x: Array) -> Array:
        """Repeats the groups along the last axis, so that each shard convolves its own with its own window."""
        # A selection, because XLA partitions a repeat with all-to-alls.
        axes, g, rows = self.settings.mesh_axes, self.groups, x.shape[:-1]
        group = jnp.arange(g * self.copies)[None] // self.copies
        own = place(group == jnp.arange(g)[:, None], axes, None, "tensor")
        own = own.reshape(*(1 for _ in rows), *own.shape, 1)
        copies = jnp.where(own, x.reshape(*rows, g, 1, self.n), 0).sum(axis=-3)
        return place(copies.reshape(*rows, x.shape[-1] * self.copies), axes, *[...] * len(rows), "tensor")


def _join(x: Array, B: Array, C: Array) -> Array:
    """The inverse of `_split`, from `(m, k - 1, h, p)` and two of `(m, k - 1, g, n)`."""
    (m, j, h, p), (g, n) = x.shape, B.shape[2:]
    heads = x.reshape(m, j, g, h // g, p)
    shared = jnp.broadcast_to(jnp.concatenate([B, C], -1)[:, :, :, None], (m, j, g, h // g, 2 * n))
    return jnp.concatenate([heads, shared], -1).reshape(m, j, h, p + 2 * n)
