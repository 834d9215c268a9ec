"""The one sheet of an xlsx workbook, as a table."""

import datetime
import itertools
import re
import zipfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from trainer.errors import InputError, TrainerError, require
from trainer.sources import limits
from trainer.sources.headers import Cells, records
from trainer.sources.rows import tidy
from trainer.storage.files import File

_HOLDS_CELLS = re.compile(r"(worksheets/[^/]+|sharedStrings)\.xml$")
_CELL = re.compile(rb"<(?:\w+:)?c[ />]")
_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Workbook:
    file: File
    has_header: bool = True

    def rows(self, start: int = 0) -> Generator[Any]:
        yield from itertools.islice(records(self._cells(), self.file, self.has_header), start, None)

    def _cells(self) -> Iterator[Cells]:
        openpyxl = require("openpyxl", "xlsx", "reading xlsx")
        with self.file.open_raw() as raw:
            try:
                _refuse_what_is_too_large(zipfile.ZipFile(raw), self.file)
                # Read twice, since a formula that was never calculated looks like an empty cell in the first.
                values, formulas = (openpyxl.load_workbook(raw, read_only=True, data_only=d) for d in (True, False))
                sheets = [s for s in values.worksheets if any(map(any, s.iter_rows(max_row=100, values_only=True)))]
                if len(sheets) > 1:
                    names = ", ".join(sheet.title for sheet in sheets)
                    raise InputError(f"{self.file} has data on several sheets ({names}). Save the one you want alone")
                for sheet in sheets:
                    yield from self._sheet(sheet, formulas[sheet.title])
            except (TrainerError, MemoryError):
                raise
            except Exception as error:  # zipfile, zlib, the XML parser and openpyxl each have errors of their own
                raise InputError(f"{self.file} is not a sound xlsx workbook ({error}). Save it again") from error

    def _sheet(self, values: Any, formulas: Any) -> Iterator[Cells]:
        for sheet in (values, formulas):
            sheet.reset_dimensions()  # some writers record them wrongly
        for number, (row, written) in enumerate(zip(values.values, formulas.values, strict=True), 1):
            where = f"{self.file}, row {number}"
            if len(row) > limits.COLUMNS:
                raise InputError(f"{where}: the row has {limits.TOO_WIDE}. Drop some")
            if any(value is None and formula is not None for value, formula in zip(row, written, strict=False)):
                raise InputError(f"{where}: a formula has no stored result. Save the sheet as CSV from a spreadsheet")
            # A sheet has no cell count: what is not written is empty.
            yield where, [*map(_sheet_value, row), ...]


def _sheet_value(value: Any) -> Any:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return value if type(value) in (int, float) else "" if value is None else tidy(str(value))


def _refuse_what_is_too_large(archive: zipfile.ZipFile, file: File) -> None:
    """openpyxl holds a row whole before it hands it over, so the XML is skimmed first."""
    if sum(member.file_size for member in archive.infolist()) > limits.WORKBOOK_BYTES:
        raise InputError(f"{file} unpacks to more than the limit of 2 GiB. Save it as CSV")
    for name in filter(_HOLDS_CELLS.search, archive.namelist()):
        size = cells = 0
        with archive.open(name) as part:
            for block in iter(partial(part.read, _BLOCK_BYTES), b""):
                if b"row>" in block or b"si>" in block:  # a row or a shared string ends
                    size = cells = 0
                    continue
                size, cells = size + len(block), cells + len(_CELL.findall(block))
                if size > limits.RECORD_CHARACTERS:
                    raise InputError(f"{file}: a row is {limits.TOO_LONG}. Split it")
                if cells > limits.COLUMNS:
                    raise InputError(f"{file}: a row has {limits.TOO_WIDE}. Drop some")
