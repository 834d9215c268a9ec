"""A table's rows of cells as records: which row names the columns, and which rows are not data."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from trainer.errors import BadRecord, InputError
from trainer.messages import say, warn
from trainer.sources.numbers import is_missing_number, readings
from trainer.sources.rows import WHERE, column_key
from trainer.storage.files import File

SAMPLE_ROWS = 200
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+")
_NUMBER_THEM = "Add a row of names, or give --no-header, which names the columns 1, 2, 3 and so on"
Cells = tuple[str, list[Any]]
"""Where a row is, and its cells."""


class _Start(NamedTuple):
    names: dict[int, str]
    first_row: int
    keys: list[str]
    """Of the header's cells, to know it when it is repeated."""


def records(rows: Iterable[Cells | BadRecord], file: File, has_header: bool) -> Iterator[Any]:
    rows = (row for row in rows if isinstance(row, BadRecord) or _filled(row[1]))
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
    if not sample:
        return
    if all(isinstance(row, BadRecord) for row in sample):
        raise next(row.refusal() for row in sample if isinstance(row, BadRecord))
    names, first_row, keys = _after_the_header(sample, file) if has_header else _numbered(sample, file)
    width, whose = max(names) + 1, "the header names" if has_header else "the others have"
    for row in _without_the_totals(itertools.chain(sample[first_row:], rows), file):
        if isinstance(row, BadRecord):
            yield row
            continue
        where, cells = row
        if cells[-1] is ...:
            cells = cells[:-1] + [""] * (width + 1 - len(cells))
        filled = _filled(cells)
        if len(cells) < width or not names.keys() >= set(filled):
            count = max(filled[-1] + 1, min(len(cells), width))
            yield BadRecord(f"{where}: the row has {count} cell(s), and {whose} {len(names)} column(s)")
        elif len(filled) != len(keys) or any(column_key(str(cells[i])) != k for i, k in zip(filled, keys, strict=True)):
            yield {name: cells[index] for index, name in names.items()} | {WHERE: where}


def _without_the_totals(rows: Iterable[Cells | BadRecord], file: File) -> Iterator[Cells | BadRecord]:
    """Totals end a table, with at most some notes below them. Elsewhere they may be data."""
    held: list[Cells] = []
    has_warned = False
    for row in rows:
        if not isinstance(row, BadRecord) and len(held) < SAMPLE_ROWS:
            filled = _filled(row[1])
            if _is_a_total(row[1], filled) or (held and len(filled) == 1 and len(row[1]) > 1):
                held.append(row)
                continue
        if held and not has_warned:
            has_warned = True
            _once(warn, file, f"{held[0][0]} looks like a subtotal, and is read as data. If it is one, remove it")
        yield from held
        held.clear()
        yield row
    if held:
        below = f", with the {len(held) - 1} row(s) below it" if held[1:] else ""
        _once(say, file, f"{held[0][0]} is a totals row, and is passed over{below}")


def _is_a_total(cells: list[Any], filled: list[int]) -> bool:
    """It has figures or gaps, where a row about the word "sum" has other words."""
    if not _TOTAL.fullmatch(str(cells[filled[0]])):
        return False
    return len(filled) < len(cells) or len(filled) == 1 or any(readings(cells[index]) for index in filled[1:])


def _filled(cells: list[Any]) -> list[int]:
    return [index for index, value in enumerate(cells) if value != "" and value is not ...]


def _numbered(sample: list[Cells | BadRecord], file: File) -> _Start:
    widths = [0 if isinstance(row, BadRecord) else len(row[1]) - (row[1][-1] is ...) for row in sample]
    is_sheet = any(row[1][-1] is ... for row in sample if not isinstance(row, BadRecord))
    width = max(widths) if is_sheet else Counter(filter(None, widths)).most_common(1)[0][0]
    titles = next(at for at, cells in enumerate(widths) if cells != 1) if width > 1 else 0
    if titles:
        _once(say, file, f"the first {titles} row(s) of {file} have one cell, and are passed over")
    return _Start({index: str(index + 1) for index in range(width)}, titles, [])


def _after_the_header(sample: list[Cells | BadRecord], file: File) -> _Start:
    if _has_row_names(sample):
        sample[0] = sample[0][0], ["", *sample[0][1]]  # type: ignore[index]
    at = _header_position(sample)
    where, header = sample[at]  # type: ignore[misc]
    body = [row[1] for row in sample[at + 1 :] if not isinstance(row, BadRecord)]
    names = {index: str(header[index]) for index in _filled(header)}
    if len(names) > 1 and all(map(_NUMBER.fullmatch, names.values())) and "1" not in names.values():
        raise InputError(f"{where}: the first row holds numbers, so the table has no header. {_NUMBER_THEM}")
    keys, is_data = list(map(column_key, names.values())), _is_like_the_body(header, body)
    doubt = f"{where}: the first row is like those below it, so the table seems to have no header. {_NUMBER_THEM}"
    for key, count in Counter(keys).items():
        if count > 1:
            raise InputError(
                doubt if is_data else f"{where}: {count} columns are named {key!r}. Give each its own name"
            )
    if is_data:
        _once(warn, file, doubt)
    if at:
        _once(say, file, f"{where} is the header; the {at} row(s) above it are passed over")
    last = max(names)
    unnamed = {index for cells in body for index in _filled(cells) if index < last} - names.keys()
    return _Start(dict(sorted((names | {index: f"unnamed {index + 1}" for index in unnamed}).items())), at + 1, keys)


def _has_row_names(sample: list[Cells | BadRecord]) -> bool:
    """R writes each row's name before its cells, and no cell for that in the header."""
    header, *body = [row[1] for row in sample if not isinstance(row, BadRecord)]
    if isinstance(sample[0], BadRecord) or not body or not 1 < len(header) == len(_filled(header)):
        return False
    if any(len(cells) != len(header) + 1 for cells in body) or len({cells[0] for cells in body} - {""}) < len(body):
        return False
    is_filled = any(cells[-1] not in ("", ...) for cells in body)  # or the rows end with a separator
    return is_filled and (bool(readings(body[0][0])) or _is_like_the_body(body[0], body[1:]))


def _header_position(sample: list[Cells | BadRecord]) -> int:
    """The first row that is as wide as the table. Titles and notes above it are narrower."""
    filled = {at: _filled(row[1]) for at, row in enumerate(sample) if not isinstance(row, BadRecord)}
    usual = Counter(map(len, filled.values())).most_common(1)[0][0]
    for at, cells in filled.items():
        is_comment = len(cells) != usual and str(sample[at][1][0]).startswith("#")  # type: ignore[index]
        # pandas leaves the names of its index columns empty.
        after_an_index = cells == list(range(usual - len(cells), usual)) and 2 * len(cells) >= usual
        if (len(cells) >= usual or after_an_index) and not is_comment:
            if bad := next((row for row in sample[:at] if isinstance(row, BadRecord)), None):
                raise InputError(f"{bad}. Mend the file's first rows")
            return at
    raise AssertionError("the most usual width is that of some row")


def _is_like_the_body(header: list[Any], body: list[list[Any]]) -> bool:
    """No word stands over a column of numbers; and a word comes again in its column, or numbers are no series."""
    body, numbers, comes_again = [cells for cells in body if cells != header], list[float](), False
    for index in _filled(header):
        below = [cells[index] for cells in body if index < len(cells) and not is_missing_number(cells[index])]
        if found := readings(header[index]):
            numbers.append(next(iter(found.values())))
        elif below and all(map(readings, below[:20])) and not is_missing_number(header[index]):
            return False
        else:
            comes_again |= header[index] in below
    # Columns may be named after years, wavelengths or their places.
    is_series = len(set(numbers)) == len(numbers) and numbers in (sorted(numbers), sorted(numbers, reverse=True))
    return comes_again or not is_series


_said: set[tuple[str, str]] = set()


def _once(tell: Callable[[str], None], file: File, text: str) -> None:
    """A file is read again for each pass."""
    if (str(file), text) not in _said:
        _said.add((str(file), text))
        tell(text)
