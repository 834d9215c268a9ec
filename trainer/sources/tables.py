"""CSV as people save it. Cells stay text, so that nothing is retyped on the way in."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from trainer.errors import BadRecord, InputError
from trainer.sources import limits
from trainer.sources.headers import SAMPLE_ROWS, Cells, records
from trainer.sources.rows import tidy
from trainer.sources.spans import Span

_SEPARATORS = "\t;|,"  # in a tie the comma loses: it is the one that also stands in numbers and names
_END = "\0end of file\0"
_TOO_WIDE = f"the row has {limits.TOO_WIDE}"
_EXCEL_TEXT = re.compile(r'="(.*)"')


def detect_separator(sample: str) -> str:
    lines = sample.lstrip("\ufeff").splitlines(keepends=True)[: 2 * SAMPLE_ROWS]
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE | re.DOTALL)):
        return declared[1]

    def evenness(separator: str) -> float:
        try:
            rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return 0
        widths = [len(row) for row in rows if any(map(str.strip, row))]
        width, rows_of_it = Counter(widths).most_common(1)[0] if widths else (0, 0)
        return rows_of_it / len(widths) if width > 1 else 0

    best = max(_SEPARATORS, key=evenness)
    return best if evenness(best) else ","


class _RowText:
    """The lines of the row that `csv` is reading. It refuses a row past the limits before any cell is made."""

    def __init__(self, separator: str, too_wide: re.Pattern[str]) -> None:
        self._separator, self._too_wide = separator, too_wide
        self._begin()

    def _begin(self) -> None:
        self._text = io.StringIO()
        self._size = self._separators = 0
        self._next_look = limits.COLUMNS

    def add(self, line: str) -> None:
        self._size += len(line)
        self._separators += line.count(self._separator)
        if self._size > limits.RECORD_CHARACTERS:
            raise csv.Error(f"the row is {limits.TOO_LONG}")
        self._text.write(line)
        if self._separators >= self._next_look:  # they may all be in quotes
            if self._too_wide.match(self._text.getvalue()):
                raise csv.Error(_TOO_WIDE)
            self._next_look = 2 * self._separators

    def pop(self) -> str:
        text = self._text.getvalue()
        self._begin()
        return text


@dataclass(frozen=True)
class Csv:
    span: Span
    separator: str
    has_header: bool = True

    def rows(self, start: int = 0) -> Generator[Any]:
        yield from itertools.islice(records(self._cells(), self.span.file, self.has_header), start, None)

    def _cells(self) -> Iterator[Cells | BadRecord]:
        span = self.span
        mark = re.escape(self.separator)
        cell = rf'(?: *+"(?:[^"]++|"")*+"(?:(?!{mark})\s)*+|(?! *")[^{mark}]*+)'
        well_quoted = re.compile(rf"{cell}(?:{mark}{cell})*+").fullmatch
        taken = _RowText(self.separator, re.compile(rf"(?:{cell}{mark}){{{limits.COLUMNS}}}+"))

        def lines() -> Iterator[str]:
            for line in span.pieces(limits.RECORD_CHARACTERS + 1):
                taken.add(line)
                yield line
            yield _END  # it ends up inside a cell only if a quote was left open

        csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_CHARACTERS))
        reader, line = csv.reader(lines(), delimiter=self.separator, skipinitialspace=True), 1
        try:
            for cells in reader:
                if len(cells) > limits.COLUMNS:
                    raise csv.Error(_TOO_WIDE)
                written = taken.pop()
                if cells and _END in cells[-1]:
                    if cells != [_END]:
                        raise csv.Error("a quote opens here and is never closed")
                elif flaw := span.flaw(written):
                    yield BadRecord(f"{span.where(line)}: {flaw}")
                elif '"' in written and not well_quoted(written):
                    if reader.line_num > line:
                        raise csv.Error("a stray quote opens here and takes in the rows below")
                    # A quote that does not enclose its cell is part of the text.
                    yield span.where(line), [tidy(text) for text in written.split(self.separator)]
                elif not (line == 1 and cells and cells[0].lower().startswith("sep=")):
                    yield span.where(line), [_unwrapped(tidy(text)) for text in cells]
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{span.where(line)}: {error}. Mend that row") from error


def _unwrapped(text: str) -> str:
    """Exporters write ="007" to keep a spreadsheet from dropping the zeros."""
    return match[1] if text.startswith('="') and (match := _EXCEL_TEXT.fullmatch(text)) else text
