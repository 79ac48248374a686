"""Hands out the pages of a pool, or its slots."""

from collections import OrderedDict


class Allocator:
    """Counts the holders of each unit. A unit with a key outlives its holders, until its room is needed.

    Attributes:
      by_key: The units whose contents can be shared.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # with a key but no holder, the least recently held first
        self._free: list[int] = []
        self._touched = 0  # the units from here on have never been taken

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def take(self) -> int:
        """A unit to write to. One must be available."""
        if self._free:
            unit = self._free.pop()
        elif self._touched < self.size:
            unit, self._touched = self._touched, self._touched + 1
        else:
            unit, _ = self._idle.popitem(last=False)
            del self.by_key[self._keys.pop(unit)]
        self._holders[unit] = 1
        return unit

    def is_held(self, unit: int) -> bool:
        return unit in self._holders

    def hold(self, unit: int) -> None:
        """Adds a holder to a unit of `by_key`."""
        self._idle.pop(unit, None)
        self._holders[unit] = self._holders.get(unit, 0) + 1

    def drop(self, unit: int) -> None:
        if others := self._holders.pop(unit) - 1:
            self._holders[unit] = others
        elif unit in self._keys:
            self._idle[unit] = None
        else:
            self._free.append(unit)

    def share(self, unit: int, key: bytes) -> None:
        """Lists a held unit in `by_key`, unless another has the same contents. It must not be written again."""
        if key not in self.by_key:
            self.by_key[key], self._keys[unit] = unit, key
