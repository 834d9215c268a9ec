"""What all readers' rows have in common: where they came from, and how their columns are found."""

import unicodedata
from collections.abc import Iterable
from typing import Any

from trainer.errors import BadRecord, InputError, listing, suggestion

Row = dict[str, Any]
WHERE = "__where__"
CONTINUES = "__continues__"
"""Marks a piece of a text file that goes on from the piece before."""


def tidy(text: str) -> str:
    """Without stray spaces, and in one Unicode form."""
    if text.isascii():
        return text.strip()
    return unicodedata.normalize("NFC", text.replace("\xa0", " ").replace("\u200b", "").replace("\ufeff", "")).strip()


def column_key(name: str) -> str:
    return " ".join(tidy(name).casefold().replace("_", " ").split())


def columns_of(row: Row) -> list[str]:
    return [name for name in row if name not in (WHERE, CONTINUES)]


def find_column(names: Iterable[str], wanted: str) -> str | None:
    names = list(names)
    return wanted if wanted in names else next((n for n in names if column_key(n) == column_key(wanted)), None)


def choose_column(row: Row, given: str | None, usual: Iterable[str], flag: str, fallback: Iterable[str] = ()) -> str:
    """The column that the flag names; else the first usual one; else the only one in `fallback`."""
    names, fallback = columns_of(row), list(fallback)
    for wanted in [given] if given else usual:
        if (found := find_column(names, wanted)) is not None:
            return found
    if not given and len(fallback) == 1:
        return fallback[0]
    problem = f"has no column {given!r}" if given else "has no column with a usual name"
    raise InputError(
        f"{row[WHERE]} {problem}. Its columns are: {listing(names, 40)}.{suggestion(given or '', names)} "
        f"Name one with {flag}"
    )


def cell(row: Row, name: str) -> Any:
    """The value in that column, however this file spells the column's name."""
    if name in row:
        return row[name]
    if (found := find_column(columns_of(row), name)) is None:
        raise BadRecord(f"{row[WHERE]}: there is no {name!r}, only {listing(columns_of(row))}")
    return row[found]


def text_cell(row: Row, name: str) -> str:
    return as_text(cell(row, name), row, name)


def as_text(value: Any, row: Row, name: str) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise BadRecord(
            f"{row[WHERE]}: {name!r} is {'missing' if value is None else 'a ' + type(value).__name__}, not text"
        )
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BadRecord(f"{row[WHERE]}: {name!r} holds half of a Unicode surrogate pair") from None
        value = unicodedata.normalize("NFC", value)
    return value.replace("\r\n", "\n") if "\r" in value else value
