"""What a model needs of each part of its layers. `docs/extending.md` shows how to write one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from flax import nnx
from jax import Array

from jax_ssm._ops.project.api import Norm, Residual
from jax_ssm.nn._batch import Batch
from jax_ssm.nn._projection import Settings
from jax_ssm.nn._tensor import Tensor


class Capacity(NamedTuple):
    """How much memory to allocate.

    Attributes:
      pooled: Whether a table hands out the pages. Otherwise each sequence has one slot and one page.
    """

    slots: int
    pages: int
    page_size: int
    pooled: bool


class Memory(NamedTuple):
    """What a part keeps between calls. Axis 0 of every array is slots or pages, and zeros are fresh.

    Attributes:
      by_slot: A pytree of a fixed size for each sequence, such as a recurrent state.
      by_page: Named arrays that grow with a sequence, such as keys and values. Their axis 1 is a page's tokens.
    """

    by_slot: Any = None
    by_page: Mapping[str, Array] = {}


class Deferred(NamedTuple):
    """Memory by slot, with the recent inputs of each row of the batch that it does not include yet."""

    by_slot: Any
    backlog: Array


class Block(NamedTuple):
    """The rest of `residual + part(norm(x))`. A part hands these to its projections, which need no launch for them.

    Attributes:
      copies: Arrays that equal the part's input, if there is no `norm`. Projections that each read their own leave
        the sum of their gradients to the kernel of the norm before them. A part may ignore them.
    """

    norm: Norm | None = None
    residual: Array | Residual | None = None
    copies: Sequence[Array] = ()


class Routing(NamedTuple):
    """What a router did, as sums over the real tokens. Those of several layers or shards can be added up.

    Attributes:
      chosen: For each expert, the tokens that went to it.
      scores: For each expert, its scores, once each token's have been made to sum to 1.
    """

    chosen: Array
    scores: Array
    tokens: Array

    def balance(self) -> Array:
        """The load-balancing loss (Fedus, Zoph and Shazeer, 2021), as `transformers` scales it. 0 without tokens."""
        tokens = self.tokens.clip(1)
        return len(self.chosen) * ((self.chosen / tokens) * (self.scores / tokens)).sum()


class Output(NamedTuple):
    """The result of `Part.forward`. `memory` is None if the call had none, or if the part keeps nothing."""

    y: Array
    memory: Memory | None = None
    routing: Routing | None = None  # of a part with a router, in a call without memory


class Part(nnx.Module):
    """A mixer or an MLP, as a model uses it. These methods are for the library, and not for its users.

    Attributes:
      uses_slots: Whether the part has memory by slot.
      page_arrays: The names of its arrays by page.
    """

    uses_slots: ClassVar[bool] = False
    page_arrays: ClassVar[tuple[str, ...]] = ()
    settings: Settings

    def allocate(self, capacity: Capacity) -> Memory:
        """Fresh memory."""
        return Memory()

    def with_backlog(self, by_slot: Any, rows: int, steps: int) -> Any:
        """The memory for a loop of this many decoding steps, in which `Batch.defers` lets the part write it less often.

        It is `by_slot` itself, or a `Deferred` of it.
        """
        return by_slot

    def forward(self, x: Array, memory: Memory | None, batch: Batch, block: Block) -> Output:
        """`block.residual + part(block.norm(x))`. Without `memory`, sequences start afresh and nothing is kept.

        `x` is finite at padding, and `y` must be too.
        """
        raise NotImplementedError

    def tensors(self) -> Iterator[Tensor]:
        """The parameters as a checkpoint of `transformers` holds them, with names that start inside the part."""
        raise NotImplementedError
