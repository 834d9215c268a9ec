"""One global batch while it is being filled."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Drawn(NamedTuple):
    """An item of a mixture."""

    source: str
    item: Any
    epoch: int = 0


class Slots:
    """Only this process's slots are kept."""

    def __init__(self, first: int, size: int, rank: int, processes: int) -> None:
        self.first, self.size = first, size
        """The examples before the batch, and in it."""
        self.mine = range(rank * size // processes, (rank + 1) * size // processes)
        self.items: list[Any] = [None] * len(self.mine)
        self.spares: list[Sequence[Any]] = [()] * len(self.mine)

    def put(self, slots: Sequence[int], items: Sequence[Any], spares: Sequence[Sequence[Any]] | None = None) -> None:
        start = self.mine.start
        for slot, item in zip(slots, items, strict=True):
            self.items[slot - start] = item
        for slot, own in zip(slots, spares or (), strict=False):
            self.spares[slot - start] = own
