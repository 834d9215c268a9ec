"""--group-column: one source as two, with all rows of a group on one side."""

import copy
import itertools
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from trainer.data.holdout import holdout_indices
from trainer.errors import BadRecord
from trainer.sources.rows import Row, cell, choose_column, column_key, tidy
from trainer.sources.source import Source, Unit
from trainer.storage.cache import cached_json


def split_by_group(source: Source, column: str) -> tuple[Source, Source]:
    """Into training and validation. Neither has that column, so a model cannot learn from it."""
    column = choose_column(source.first_row, column, (), "--group-column")

    def held_groups() -> list[str]:
        found = source.tally(quiet=True).converted(lambda row: _group_of(row, column), source.rows())
        groups = [group for group in found if group]
        return sorted({groups[at] for at in holdout_indices(len(groups), groups=groups)[1]})

    held = frozenset(cached_json("groups", [source.cache_key, column], held_groups))

    def side(is_held: bool) -> Source:
        own, name = copy.copy(source), f"{'held out' if is_held else 'kept'} by {column_key(column)}"
        own.units = [_Side(unit, column, held, is_held) for unit in source.units]
        own.fingerprint, own.cache_key = f"{source.fingerprint}, {name}", [*source.cache_key, name]
        del own.first_row
        return own

    return side(False), side(True)


def _group_of(row: Row, column: str) -> str:
    """Empty for a row that has none, which is trained on."""
    value = cell(row, column)
    return "" if value is None else tidy(str(value)).casefold().removesuffix(".0")


@dataclass(frozen=True)
class _Side:
    unit: Unit
    column: str
    held: frozenset[str]
    is_held: bool

    def rows(self, start: int = 0) -> Generator[Any]:
        yield from itertools.islice(filter(None, map(self._own, self.unit.rows())), start, None)

    def _own(self, row: Any) -> Any:
        """A corrupt row is counted once, with the training rows."""
        try:
            if isinstance(row, BadRecord):
                raise row
            if (_group_of(row, self.column) in self.held) != self.is_held:
                return None
        except BadRecord as bad:
            return None if self.is_held else bad
        return {name: value for name, value in row.items() if column_key(name) != column_key(self.column)}

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "unit"), name)
