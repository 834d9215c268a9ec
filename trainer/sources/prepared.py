"""Indexed data that a recipe has prepared: a `datasets.Dataset` over one memory-mapped Arrow file in the cache."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from trainer.data.fingerprint import size_of
from trainer.data.indexed import Rows
from trainer.data.mapped import watch_mapping
from trainer.data.records import Tally
from trainer.storage import disk
from trainer.storage.cache import cached

T = TypeVar("T")
_GROUP_BYTES = 8 << 20


class Prepared(NamedTuple):
    dataset: Any
    counts: Counter[str]
    """What was skipped, dropped or cut while it was made."""


def prepared(
    kind: str, key: Any, schema: Any, make: Callable[[Tally], Iterable[dict[str, Any]]], skip_bad: bool
) -> Prepared:
    """`make` gives batches of rows, by column."""
    import datasets

    def fill(folder: Path) -> None:
        tally = Tally(skip_bad)
        with (folder / "rows.arrow").open("wb") as file, pa.ipc.new_stream(file, schema) as writer:
            for columns in make(tally):
                writer.write_table(pa.table(columns, schema))
        disk.write_json(folder / "counts.json", tally.counts)

    folder = cached(kind, key, fill)
    dataset = datasets.Dataset.from_file(str(folder / "rows.arrow"))
    watch_mapping(dataset, folder / "rows.arrow")
    return Prepared(dataset, Counter(disk.read_json(folder / "counts.json")))


def in_groups(items: Iterable[T]) -> Iterator[list[T]]:
    """As many at a time as make a good Arrow batch."""
    group, size = [], 0
    for item in items:
        group.append(item)
        if (size := size + size_of(item) + 100) >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


class PreparedRows(Rows):
    """Cells are taken straight from the Arrow columns: the Dataset's own indexing takes ten times as long."""

    def __init__(self, made: Prepared) -> None:
        super().__init__(made.dataset)
        self.counts = made.counts

    @cached_property
    def columns(self) -> dict[str, Any]:
        return {name: self.data.data.column(name) for name in self.data.column_names}

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the file for itself."""
        return {name: value for name, value in vars(self).items() if name != "columns"}
