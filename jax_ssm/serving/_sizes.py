"""An engine's limits, and the shapes of the programs that it compiles."""

from dataclasses import dataclass
from typing import NamedTuple

PAGE = 16  # tokens. It is also the unit in which prefixes are shared.
MOST_STEPS = 8  # that one call decodes. They cross the end of a page at most once.


class Shape(NamedTuple):
    """What a program is compiled for.

    Attributes:
      decoding: The rows for requests that read one token.
      prompts: The rows for chunks of prompts. With any, the tokens of all rows are packed into one sequence.
      tokens: The most that one step reads.
      steps: How many a call takes. Only a program without prompts takes several.
    """

    decoding: int
    prompts: int
    tokens: int
    steps: int = 1

    @property
    def rows(self) -> int:
        return self.decoding + self.prompts


@dataclass(frozen=True)
class Sizes:
    """The limits of one engine.

    Attributes:
      seats: How many requests run at once. A seat is a row of the page table and of the sampler's arrays.
      max_length: Of a prompt with its answer.
      slots: The recurrent states in the pool, or 0 if the model has none.
      pages: The pages in the pool, or 0 if the model has no attention.
      shapes: In rising order of `decoding` and then of `tokens`.
      prefix_cache: Whether requests share prefixes.
      penalties: Whether a request may have one.
    """

    seats: int
    max_length: int
    slots: int
    pages: int
    shapes: tuple[Shape, ...]
    prefix_cache: bool
    penalties: bool = True

    @property
    def step_tokens(self) -> int:
        return max(shape.tokens for shape in self.shapes)

    @property
    def step_prompts(self) -> int:
        return max(shape.prompts for shape in self.shapes)

    @property
    def mixes(self) -> bool:
        """Whether a step that reads prompts also has rows for decoding."""
        return any(shape.prompts and shape.decoding for shape in self.shapes)

    def decoding_shape(self, decoding: int) -> Shape:
        return next(shape for shape in self.shapes if not shape.prompts and shape.decoding >= decoding)

    def mixed_shape(self, decoding: int, tokens: int) -> Shape:
        """For a step that could read `tokens` in all. It leaves some for later rather than compute much padding."""
        rows = next(shape.decoding for shape in self.shapes if shape.prompts and shape.decoding >= decoding)
        shapes = [shape for shape in self.shapes if shape.prompts and shape.decoding == rows]
        i = next(i for i, shape in enumerate(shapes) if shape.tokens >= tokens)
        return shapes[i - 1] if i and 4 * tokens < 3 * shapes[i].tokens else shapes[i]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
