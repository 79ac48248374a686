"""What a family makes of a config: the layers of a `CausalLM`, and their names in a checkpoint."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_ssm.nn._part import Part


@dataclass(frozen=True)
class Branch:
    """One term of a stage: `after · part(before · norm(x))`.

    Attributes:
      name: The layer's attribute that holds the part. Users store parameters and states under it.
      stored_as: The part's name within a layer of the checkpoint.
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
    """

    embed: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    layers: str = "model.layers"
    aliases: Mapping[str, str] = field(default_factory=dict)
    pieces: Mapping[str, Sequence[str]] = field(default_factory=dict)
    unread: tuple[str, ...] = ()

    def usual_spelling(self, name: str) -> str:
        for pattern, usual in self.aliases.items():
            name = re.sub(pattern, usual, name)
        return name

    def pieces_of(self, name: str) -> list[str]:
        """The names of a tensor's pieces, if it may be stored in pieces."""
        cuts = ((whole, piece) for whole, pieces in self.pieces.items() for piece in pieces)
        return [name.replace(f".{whole}.", f".{piece}.") for whole, piece in cuts if f".{whole}." in name]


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
