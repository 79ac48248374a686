"""What the scheduler knows of a request."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jax_ssm.serving._sizes import PAGE


class Saved(NamedTuple):
    """A slot that holds the recurrent state after this many tokens."""

    position: int
    slot: int


@dataclass(eq=False, slots=True)
class Request:
    """A step is planned before the last one's tokens are known. So `position` runs ahead of `verified`.

    Attributes:
      tokens: The prompt, and then the part of the answer that has reached the host.
      limit: The most tokens that the prompt and the answer may have together.
      settings: Its row for the sampler.
      penalized: Whether the sampler must count its tokens.
      scoring: Whether it still needs log-probabilities of its prompt.
      cached_tokens: How many came from the prefix cache when it first ran.
      position: The tokens that the planned steps read.
      verified: The tokens that are known to have been read with finite results.
      pending: The tokens that the planned steps will add to `tokens`.
      in_flight: The planned steps that it has a row in.
      seat: -1 while it waits.
      pages: In order. The device's table has the first `listed`.
      slot: The one that its steps write, or -1.
      source: A slot that its next step reads in place of that, or -1.
      branches: The positions at which it leaves a recurrent state for other requests.
      saved: Such states, until they are verified.
      checkpoints: States at the last ends of pages in the answer. The next turn of a chat may continue from one.
    """

    id: int
    tokens: array
    prompt_length: int
    limit: int
    settings: np.ndarray
    penalized: bool = False
    scoring: bool = False
    cached_tokens: int | None = None
    position: int = 0
    verified: int = 0
    pending: int = 0
    in_flight: int = 0
    seat: int = -1
    pages: list[int] = field(default_factory=list)
    listed: int = 0
    slot: int = -1
    source: int = -1
    branches: set[int] = field(default_factory=set)
    saved: list[Saved] = field(default_factory=list)
    checkpoints: list[Saved] = field(default_factory=list)
    _keys: list[bytes] = field(default_factory=list)

    def vacate(self) -> None:
        """Forgets its place in the pool."""
        self.position = self.verified = self.listed = 0
        self.seat = self.slot = self.source = -1
        self.pages, self.saved, self.checkpoints = [], [], []

    def key(self, position: int) -> bytes:
        """Identifies the tokens up to the end of a page. The hash is one for which nobody can craft a collision."""
        keys = self._keys
        while (start := len(keys) * PAGE) < position:
            page = self.tokens[start : start + PAGE].tobytes()
            keys.append(hashlib.sha256(keys[-1] + page if keys else page).digest())
        return keys[position // PAGE - 1]
