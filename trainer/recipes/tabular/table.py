"""A table's cells, and each column read as numbers, dates or categories."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import numpy as np

from trainer import InputError
from trainer.recipes.kit import (
    WHERE,
    Row,
    column_key,
    columns_of,
    folded,
    is_code,
    is_missing_number,
    label_text,
    limits,
    listing,
    readings,
    tidy,
    warn,
)
from trainer.recipes.tabular.config import TabularConfig
from trainer.recipes.tabular.dates import ORDERS, date_readings

_WITH_UNIT = re.compile(r"([-+]?[\d.,]++)(?<=\d) ?([^\d\s.,]\D{0,11})")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0")
_BOUND = re.compile(r"[<>≤≥~≈]")
_MOST_LEVELS = 20


class _AsNumbers:
    """A column under each decimal mark, with NaN for a cell that does not fit it. Each cell is parsed once."""

    def __init__(self, column: list[Any]) -> None:
        found = list(map(readings, column))
        self.by_mark = {mark: np.array([ways.get(mark, math.nan) for ways in found]) for mark in ".,"}
        self.is_gap = np.array(list(map(is_missing_number, column)), bool)
        fits = {mark: ~np.isnan(values) for mark, values in self.by_mark.items()}
        self.strays = np.flatnonzero(~(fits["."] | fits[","] | self.is_gap))
        self.doubtful = np.flatnonzero(fits["."] & fits[","] & (self.by_mark["."] != self.by_mark[","]))
        self.telling_marks = Counter(next(iter(ways)) for ways in found if len(ways) == 1)
        self.are_most = 2 * len(self.strays) < (~self.is_gap).sum() and not any(map(is_code, column))


class Table:
    """Columns of untyped cells. A cell that a row lacks, as in JSON, is None."""

    def __init__(self, rows: Iterable[Row], config: TabularConfig, plain_points: bool = True) -> None:
        """`plain_points`: the cells are not parted by semicolons, so nobody wrote 1.234 for a thousand and more."""
        self._plain_points = plain_points
        self.marks_in_training: list[str] = []
        self._config, self._missing = config, {tidy(text) for text in config.missing} | {""}
        places, columns = list[str](), dict[str, list[Any]]()
        by_spelling: dict[str, list[Any]] = {}
        by_key: dict[str, str] = {}
        for number, row in enumerate(rows):
            places.append(row[WHERE])
            for spelling in columns_of(row):
                if (column := by_spelling.get(spelling)) is None:
                    name = by_key.setdefault(column_key(spelling), tidy(spelling))
                    if max(len(by_key), len(row) - 1) > limits.COLUMNS:
                        raise InputError(f"{row[WHERE]}: the table has {limits.TOO_WIDE}. Drop some")
                    column = by_spelling[spelling] = columns.setdefault(name, [])
                if len(column) > number:
                    raise InputError(f"{row[WHERE]}: two columns are named {spelling!r}. Give each its own name")
                column += [None] * (number - len(column)) + [self._cleaned(row[spelling])]
        for column in columns.values():
            column += [None] * (len(places) - len(column))
        self.become(places, columns)

    def _cleaned(self, value: Any) -> Any:
        if isinstance(value, str):
            return None if (text := tidy(value)) in self._missing else text
        return None if value != value or (len(self._missing) > 1 and label_text(value) in self._missing) else value

    def become(self, places: list[str], columns: dict[str, list[Any]]) -> None:
        self.places, self.columns = places, columns
        self._names = {column_key(name): name for name in columns}
        self._parsed: dict[str, _AsNumbers] = {}
        self._marks: set[str] | None = None

    def keep(self, rows: list[int]) -> None:
        if len(rows) < len(self.places):
            kept = {name: [column[row] for row in rows] for name, column in self.columns.items()}
            self.become([self.places[row] for row in rows], kept)

    def find(self, name: str) -> str | None:
        """As this table spells it."""
        return self._names.get(column_key(name))

    def column(self, name: str) -> list[Any]:
        if (found := self.find(name)) is None:
            raise InputError(f"{self.places[0]} has no column {name!r}, only {listing(list(self.columns), 40)}. Add it")
        return self.columns[found]

    def _as_numbers(self, name: str) -> _AsNumbers:
        if (key := column_key(name)) not in self._parsed:
            self._parsed[key] = _AsNumbers(self.column(name))
        return self._parsed[key]

    def holds_numbers(self, name: str) -> bool:
        """If most cells do. The others are then mistakes, of which `numbers` names the first, or they are codes."""
        return bool(self._as_numbers(name).are_most)

    def first_code(self, name: str) -> str | None:
        """Names a cell that shows a column's numbers to be names, as among tickets, diagnoses or 0, 1, 2, 3+."""
        parsed, column = self._as_numbers(name), self.column(name)
        if not parsed.are_most or not len(parsed.strays):
            return None
        strays = {str(column[row]): row for row in reversed(parsed.strays)}
        codes = [text for text in strays if any(map(str.isdigit, text)) and not _BOUND.match(text)]
        numbers = np.unique(parsed.by_mark["."][~np.isnan(parsed.by_mark["."])])
        are_whole = not parsed.telling_marks and bool((numbers == numbers.round()).all())
        suffixes = {match[2] if (match := _WITH_UNIT.fullmatch(text)) else "" for text in codes}
        are_measures = all(suffix.islower() for suffix in suffixes)
        codes = codes if are_whole and not are_measures else [text for text in codes if text[0].isalpha()]
        are_levels = are_whole and len(numbers) <= _MOST_LEVELS and len(parsed.strays) > max(1, len(column) / 100)
        if len(codes) < 2 and not are_levels:
            return None
        row = min(strays[text] for text in codes or strays)
        return f"{column[row]!r} in {self.places[row]}"

    def numbers(self, name: str) -> np.ndarray:
        """NaN where the value is missing."""
        mark, parsed = self._decimal_mark(name), self._as_numbers(name)
        if len(unfit := np.flatnonzero(np.isnan(parsed.by_mark[mark]) & ~parsed.is_gap)):
            value = self.column(name)[unfit[0]]
            raise InputError(
                f"{self.places[unfit[0]]}: {value!r} stands in {name!r}, a column of numbers with {mark!r} as the "
                f"decimal mark. Mend it, or give --missing {str(value)!r}, --categorical {name!r} or --ignore {name!r}"
            )
        return parsed.by_mark[mark]

    def _decimal_mark(self, name: str) -> str:
        """From the cells that can be read one way only: this column's, else the others', else training's."""
        if self._config.decimal:
            return "." if self._config.decimal == "point" else ","
        parsed = self._as_numbers(name)
        if parsed.telling_marks:
            return parsed.telling_marks.most_common(1)[0][0]
        if not len(parsed.doubtful):
            return "."
        doubt, others = self.column(name)[parsed.doubtful[0]], self.decimal_marks() or set(self.marks_in_training)
        if not others and "." in doubt and self._plain_points:
            return "."
        if len(others) != 1:
            ways = " or ".join(f"{number:g}" for number in readings(doubt).values())
            raise InputError(
                f"{self.places[parsed.doubtful[0]]}: {doubt!r} in {name!r} may be {ways}, "
                "and nothing in the table tells which. Give --decimal point or --decimal comma"
            )
        return min(others)

    def decimal_marks(self) -> set[str]:
        if self._marks is None:
            parsed = map(self._as_numbers, self.columns)
            self._marks = {mark for column in parsed if column.are_most for mark in column.telling_marks}
        return self._marks

    def holds_dates(self, name: str) -> bool:
        """If nine cells in ten do."""
        cells = [value for value in self.column(name) if not is_missing_number(value)]
        others = 0
        for value in cells:
            if (others := others + (not date_readings(value))) > len(cells) / 10:
                return False
        return bool(cells)

    def date_orders(self, name: str) -> set[str]:
        """Those that the column's cells call for: both if they disagree, and none if each fits either."""
        return {next(iter(ways)) for ways in map(date_readings, self.column(name)) if len(ways) == 1}

    def first_doubtful_date(self, name: str) -> str | None:
        cells = zip(self.column(name), self.places, strict=True)
        return next((f"{place}: {v!r}" for v, place in cells if len(set(date_readings(v).values())) > 1), None)

    def dates(self, name: str, order: str | None) -> list[datetime | None]:
        """`order` is that of training, which this table's own cells override."""
        own = self.date_orders(name)
        order = min(own) if len(own) == 1 else order
        if order is None and (doubt := self.first_doubtful_date(name)):
            raise InputError(f"{doubt} in {name!r} may have the day or the month first. Write dates as 2021-03-04")
        dates = [date_readings(value).get(order or ORDERS[0]) for value in self.column(name)]
        cells = zip(self.column(name), dates, self.places, strict=True)
        if unread := [
            f"{value!r} in {place}" for value, date, place in cells if not (date or is_missing_number(value))
        ]:
            warn(f"column {name!r}: {len(unread):,} value(s) are not dates and count as gaps, such as {unread[0]}")
        return dates

    def texts(self, name: str) -> list[str]:
        """The empty text where the value is missing."""
        return ["" if value is None else _category(value) for value in self.column(name)]

    def categories(self, name: str) -> list[str]:
        return [folded(text) for text in self.texts(name)]

    def shared_unit(self, name: str) -> str | None:
        """Such as mm, if it follows a number in most cells."""
        cells = [value for value in self.column(name) if not is_missing_number(value)]
        found = (_WITH_UNIT.fullmatch(value) for value in cells if isinstance(value, str))
        units = Counter(match[2] for match in found if match and readings(match[1]))
        return next((unit for unit, count in units.most_common(1) if count > len(cells) / 2), None)

    def first_variant(self, name: str) -> str | None:
        """Names the first cell that differs from an earlier one only in letter case, letter width or a full stop."""
        spellings: dict[str, str] = {}
        for text, place in zip(self.texts(name), self.places, strict=True):
            if (earlier := spellings.setdefault(folded(text), text)) != text:
                return f"{place}: {name!r} has both {text!r} and {earlier!r}"
        return None


def _category(value: Any) -> str:
    text = label_text(value)
    if whole := _WHOLE_NUMBER.fullmatch(text):  # pandas writes 1.0 for 1 in a column that has a gap
        return whole[1]
    return text.lower() if text.lower() in ("true", "false") else text
