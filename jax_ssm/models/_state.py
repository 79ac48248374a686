"""What a model remembers between calls of `extend`."""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Int

from jax_ssm._core.checks import Arguments
from jax_ssm.nn import MambaState


class LayerState(NamedTuple):
    """Each part is None where the layer has no use for it. `keys` and `values` are those of a `KVCache`."""

    mamba: MambaState | None = None
    keys: Array | None = None
    values: Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """The state of a batch, from `CausalLM.init_state`.

    Attributes:
      layers: Axis 0 of each array is the batch.
      lengths: The tokens that each row holds. The layers share it, since one buffer cannot be donated twice.
    """

    layers: tuple[LayerState, ...]
    lengths: Array

    def take(self, rows: Int[ArrayLike, " r"]) -> "State":
        """A copy with these rows, in this order. Rows may repeat."""
        indices = Arguments("take").indices("rows", rows, "r")

        def take(x: Array) -> Array:
            given = jax.typeof(x).sharding
            kept = NamedSharding(given.mesh, PartitionSpec(None, *given.spec[1:])) if given.mesh.explicit_axes else None
            return x.at[indices].get(mode="fill", out_sharding=kept)

        return jax.tree.map(take, self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """Room for many requests, from `CausalLM.init_pool`.

    Attributes:
      layers: Axis 0 is slots in each `MambaState`, and pages in the keys and values.
    """

    layers: tuple[LayerState, ...]
