"""What a model remembers between calls of `extend`."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Int

from jax_ssm._core.checks import Arguments
from jax_ssm.nn._part import Deferred, Memory


@jax.tree_util.register_pytree_with_keys_class
class LayerState:
    """The memory of one layer's parts. Each entry of the two dicts is a child of the pytree, and an attribute.

    Attributes:
      by_slot: Each part's memory by slot, under the part's name.
      by_page: The arrays by page, under their own names.
    """

    by_slot: dict[str, Any]
    by_page: dict[str, Any]

    def __new__(cls, mamba: Any = None, keys: Any = None, values: Any = None) -> "LayerState":
        # Every layer of a stored state has these three entries, empty or not. A pickle passes them to this method.
        return cls._of({"mamba": mamba}, {"keys": keys, "values": values})

    @classmethod
    def _of(cls, by_slot: dict[str, Any], by_page: dict[str, Any]) -> "LayerState":
        state = object.__new__(cls)
        state.by_slot, state.by_page = by_slot, by_page
        return state

    def __getattr__(self, name: str) -> Any:
        for entries in vars(self).values():
            if name in entries:
                return entries[name]
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"LayerState({', '.join(f'{name}={x!r}' for name, x in (self.by_slot | self.by_page).items())})"

    def memory_of(self, part: str, page_arrays: Iterable[str]) -> Memory:
        return Memory(self.by_slot.get(part), {name: self.by_page[name] for name in page_arrays})

    def with_memory(self, part: str, memory: Memory) -> "LayerState":
        """A copy in which this part has this memory."""
        by_slot = {} if memory.by_slot is None else {part: memory.by_slot}
        return self._of(self.by_slot | by_slot, {**self.by_page, **memory.by_page})

    def without_backlog(self) -> "LayerState":
        by_slot = {name: x.by_slot if isinstance(x, Deferred) else x for name, x in self.by_slot.items()}
        return self._of(by_slot, self.by_page)

    def map(self, *, by_slot: Callable[[Array], Array], by_page: Callable[[Array], Array]) -> "LayerState":
        """Applies one function to each array by slot, and another to each array by page."""
        return self._of(
            {name: jax.tree.map(by_slot, x) for name, x in self.by_slot.items()},
            {name: jax.tree.map(by_page, x) for name, x in self.by_page.items()},
        )

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children = [(jax.tree_util.GetAttrKey(name), x) for name, x in (self.by_slot | self.by_page).items()]
        return children, (tuple(self.by_slot), tuple(self.by_page))

    @classmethod
    def tree_unflatten(cls, names: Any, children: Iterable[Any]) -> "LayerState":
        remaining = iter(children)
        return cls._of(*({name: next(remaining) for name in group} for group in names))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """The state of a batch, from `CausalLM.init_state`. A pytree, in which axis 0 of every array is the batch.

    Attributes:
      layers: Each layer's memory.
      lengths: The tokens that each row holds. The layers share it, since one buffer cannot be donated twice.
    """

    layers: tuple[LayerState, ...]
    lengths: Array

    def take(self, rows: Int[ArrayLike, " r"]) -> "State":
        """A copy with these rows, in this order. Rows may repeat."""
        indices = Arguments("take").indices("rows", rows, "r")
        return jax.tree.map(lambda x: take_rows(x, indices), self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """Room for many requests, from `CausalLM.init_pool`. A pytree.

    Attributes:
      layers: Each layer's memory. Axis 0 is slots in a recurrent state, and pages in keys and values.
    """

    layers: tuple[LayerState, ...]


def take_rows(x: Array, rows: Array) -> Array:
    given = jax.typeof(x).sharding
    kept = NamedSharding(given.mesh, PartitionSpec(None, *given.spec[1:])) if given.mesh.explicit_axes else None
    return x.at[rows].get(mode="fill", out_sharding=kept)
