"""The slots of a global batch: which lanes fill them, and the batch while it is being filled."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple


class Layout:
    """Each live lane's stretch of a batch, in the lanes' order.

    The lanes are halved again and again, and a half that has ended leaves its stretch to the other half. So a lane that
    ends moves its neighbours only, and most lanes stay with the processes that have them open.
    """

    def __init__(self, is_live: Sequence[bool]) -> None:
        self._stretches = dict(_stretches(is_live, range(len(is_live)), Fraction(0), Fraction(1)))
        self.lanes = list(self._stretches)
        self._ends = [(end.numerator << 32, end.denominator) for _, end in self._stretches.values()]

    def ends(self, first: int, size: int) -> list[int]:
        """The slot after each lane's last. Where the lanes do not divide the batch, the odd slots go round."""
        phase = first // size * 0x9E3779B1 % 2**32  # the golden ratio's multiples, which fill [0, 1) evenly
        return [-((phase * below - above * size) // (below << 32)) for above, below in self._ends]

    def of_process(self, rank: int, processes: int) -> tuple[set[int], set[int]]:
        """The lanes that reach into its slots, and those that begin in them."""
        low, high = Fraction(rank, processes), Fraction(rank + 1, processes)
        reaching = {lane: start for lane, (start, end) in self._stretches.items() if start < high and end > low}
        return set(reaching), {lane for lane, start in reaching.items() if start >= low}


def _stretches(
    is_live: Sequence[bool], lanes: range, start: Fraction, end: Fraction
) -> Iterator[tuple[int, tuple[Fraction, Fraction]]]:
    if len(lanes) == 1:
        if is_live[lanes[0]]:
            yield lanes[0], (start, end)
        return
    halves = lanes[: len(lanes) // 2], lanes[len(lanes) // 2 :]
    left, right = (len(half) if any(is_live[half.start : half.stop]) else 0 for half in halves)
    if left or right:
        middle = start + (end - start) * left / (left + right)
        yield from _stretches(is_live, halves[0], start, middle)
        yield from _stretches(is_live, halves[1], middle, end)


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
        if isinstance(slots, range):
            self.items[slots.start - start : slots.stop - start] = items
        else:
            for slot, item in zip(slots, items, strict=True):
                self.items[slot - start] = item
        for slot, own in zip(slots, spares, strict=True) if spares else ():
            self.spares[slot - start] = own
