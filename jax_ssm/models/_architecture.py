"""What a family makes of a config: the layers of a `CausalLM`, and their names in a checkpoint."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_ssm.nn._part import Part

_MATRICES: dict[str, Sequence[str]] = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}


@dataclass(frozen=True)
class Branch:
    """One term of a stage: `after · part(before · norm(x))`.

    Attributes:
      name: The layer's attribute that holds the part. Users store parameters and states under it.
      stored_as: The part's name within a layer of the checkpoint. It is empty if `renames` gives whole names.
      build: Makes the part from the model's width, the fields of `Settings`, `kernel_init` and `rngs`.
      renames: The checkpoint's own names for the part's modules. Modules with one name are joined into one tensor,
        in the order that they have here.
      interleaved: For such a name, the number of heads by which its modules are interleaved.
    """

    name: str
    stored_as: str
    build: Callable[..., Part]
    renames: Mapping[str, str] = field(default_factory=dict)
    before: float = 1.0
    after: float = 1.0
    interleaved: Mapping[str, int] = field(default_factory=dict)


class NormName(NamedTuple):
    """An RMS norm's attribute in the layer, and its name within a layer of the checkpoint."""

    name: str
    stored_as: str


@dataclass(frozen=True)
class Stage:
    """`x += post_norm(sum of the branches on norm(x))`. A layer is a list of stages."""

    norm: NormName | None
    branches: Sequence[Branch]
    post_norm: NormName | None = None


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps what lies outside the layers. The defaults are Llama's.

    Attributes:
      aliases: Patterns for other spellings in a tensor's name, each with the spelling that `save` writes.
      pieces: For a module that joins several, the names of its pieces. `save` writes the pieces. `load` takes the
        whole, or the pieces wherever they were cut.
      unread: The prefixes of the tensors that are no part of the language model, such as those of a vision tower.
      matrices: For the last word of a stack's name, those of the matrices that it holds for each expert. So with
        `{"down_proj": ["w2"]}`, `load` takes `experts.0.w2.weight` and so on in place of `experts.down_proj`.
      stacked: Whether `save` writes the stacks, and not each expert's matrices.
    """

    embed: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    layers: str = "model.layers"
    aliases: Mapping[str, str] = field(default_factory=dict)
    pieces: Mapping[str, Sequence[str]] = field(default_factory=dict)
    unread: tuple[str, ...] = ()
    matrices: Mapping[str, Sequence[str]] = field(default_factory=_MATRICES.copy)
    stacked: bool = False

    def usual_spelling(self, name: str) -> str:
        for pattern, usual in self.aliases.items():
            name = re.sub(pattern, usual, name)
        return name

    def pieces_of(self, name: str) -> list[str]:
        """The names of a tensor's pieces, if it may be stored in pieces."""
        cuts = ((whole, piece) for whole, pieces in self.pieces.items() for piece in pieces)
        return [name.replace(f".{whole}.", f".{piece}.") for whole, piece in cuts if f".{whole}." in name]

    def matrices_of(self, name: str, experts: int) -> list[str]:
        """The names of a stack's matrices in its own order, if it may be stored as those."""
        module, _, last = name.rpartition(".")
        return [f"{module}.{i}.{each}.weight" for i in range(experts) for each in self.matrices.get(last, ())]


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    layers: Sequence[Sequence[Stage]]
    epsilon: float
    tied: bool  # whether the head is the embedding
    names: Names = field(default_factory=Names)
    embedding_multiplier: float = 1.0
    logit_multiplier: float = 1.0
    zero_centered_norms: bool = False  # whether the stages' norms and the final one multiply by `1 + scale`
