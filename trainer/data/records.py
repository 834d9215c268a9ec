"""The one policy for corrupt records: each stops the run with its name, or is skipped and counted."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from trainer.errors import BadRecord
from trainer.messages import warn

T = TypeVar("T")
SKIPPED = "skipped_rows"
_NAMED = 5


@dataclass
class Tally:
    """The rows that were skipped, dropped or cut."""

    skip_bad: bool
    quiet: bool = False
    """For work that is done ahead or elsewhere. The tally that takes this one up names its records."""
    counts: Counter[str] = field(default_factory=Counter)
    causes: list[str] = field(default_factory=list)

    def corrupt(self, bad: BadRecord) -> None:
        if not self.skip_bad:
            raise bad.refusal() from bad.__cause__
        self.take_up({SKIPPED: 1}, [str(bad)])

    def sound(self, rows: Iterable[Any]) -> Iterator[Any]:
        """Readers give a BadRecord in the place of each corrupt row."""
        for row in rows:
            if isinstance(row, BadRecord):
                self.corrupt(row)
            else:
                yield row

    def converted(self, convert: Callable[[Any], T], rows: Iterable[Any]) -> Iterator[T]:
        """`convert` raises a BadRecord for a corrupt row."""
        for row in rows:
            try:
                result = convert(row)
            except BadRecord as bad:
                self.corrupt(bad)
            else:
                yield result

    def take_up(self, counts: Mapping[str, int], causes: Iterable[str]) -> None:
        for number, cause in zip(range(self.counts[SKIPPED] + 1, _NAMED + 1), causes, strict=False):
            self.causes.append(cause)
            if not self.quiet:
                warn(f"skipped: {cause}" + ("; further ones are only counted" if number == _NAMED else ""))
        self.counts.update(counts)

    def hand_over(self) -> tuple[Counter[str], list[str]]:
        """What it has counted since the last call."""
        counts, causes, self.counts, self.causes = self.counts, self.causes, Counter(), []
        return counts, causes
