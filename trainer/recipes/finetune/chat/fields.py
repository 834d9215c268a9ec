"""The fields of a row or a message are taken one by one, so that whatever is left over can be named."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from trainer.recipes.kit import WHERE, BadRecord, Row, Tally, as_text, columns_of, find_column, listing

UNUSED = "unused/"
"""Begins the count of rows in which a field was not used."""
_MOST_NAMED = 20


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def nested(text: str) -> Any:
    """A list or an object in a table's cell: JSON, or Python's own spelling, which is what pandas writes."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(text)))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError("it is neither") from error


class Fields:
    def __init__(self, row: Row, inner: Row | None = None, prefix: str = "", unused: set[str] | None = None) -> None:
        values = row if inner is None else inner
        self._row, self._prefix = row, prefix
        self._left = {name: values[name] for name in columns_of(values)}
        self._names = list(self._left)
        self.unused = set() if unused is None else unused

    @property
    def where(self) -> str:
        return str(self._row[WHERE])

    def within(self, inner: Row, name: str) -> "Fields":
        """Those of a message or the like. What is left of them counts for this row."""
        return Fields(self._row, inner, f"{name}.", self.unused)

    def unpack(self, inner: Row) -> "Fields":
        """Take an object's fields for the row's own."""
        self._left |= inner
        return self

    def look(self, name: str) -> Any:
        return self._left.get(find_column(self._left, name) or "")

    def take(self, *names: str) -> Any:
        """The first of these that holds something, or None. Another that holds the same is taken with it."""
        found = None
        for key in filter(None, (find_column(self._left, name) for name in names if self._left)):
            if is_empty(value := self._left[key]) or found is None or value == found:
                del self._left[key]
                found = found if is_empty(value) else value
        return found

    def required(self, name: str) -> Any:
        if (key := find_column(self._left, name)) is None:
            raise self.bad(f"there is no {name!r}, only {listing(self._names)}")
        return self._left.pop(key)

    def text(self, value: Any, name: str) -> str:
        return as_text(value, self._row, name)

    def optional_text(self, *names: str) -> str:
        return "" if (value := self.take(*names)) is None else self.text(value, names[0])

    def parsed(self, value: Any, name: str) -> Any:
        try:
            return nested(value) if isinstance(value, str) else value
        except ValueError:
            raise self.bad(f"{name!r} is text that is not valid JSON") from None

    def bad(self, cause: str) -> BadRecord:
        return BadRecord(f"{self.where}: {cause}")

    def pass_over(self, name: str) -> None:
        self.unused.add(self._prefix + name)

    def close(self) -> None:
        self.unused.update(self._prefix + name for name, value in self._left.items() if not is_empty(value))

    def count_unused(self, tally: Tally) -> None:
        self.close()
        # The names become tags of logged figures, where trackers allow few characters.
        tally.counts.update({UNUSED + re.sub(r"[^\w.-]", "_", name)[:60] for name in sorted(self.unused)[:_MOST_NAMED]})


def truth(value: Any) -> bool | None:
    """Of a flag as JSON or a table spells it; None for anything else."""
    spellings = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
    return spellings.get(str(value).strip().lower())
