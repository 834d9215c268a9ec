"""Plain text, JSON Lines and JSON arrays."""

import itertools
import json
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from trainer.errors import BadRecord, InputError
from trainer.sources import limits
from trainer.sources.rows import CONTINUES, WHERE, Row
from trainer.sources.spans import Span

_BLOCK_CHARACTERS = 1024
_TOO_LONG = f"the record is {limits.TOO_LONG}"
_TOO_DEEP = f"the record is {limits.TOO_DEEP}"
_DECODER = json.JSONDecoder(strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class TextBlocks:
    """Running text in blocks of whole lines, so that shuffling and holding out leave passages intact."""

    span: Span

    def rows(self, start: int = 0) -> Generator[Any]:
        yield from itertools.islice(self._blocks(), start, None)

    def _blocks(self) -> Iterator[Any]:
        span, line, size, continues = self.span, 1, 0, self.span.start > 0
        block: list[str] = []
        for piece in itertools.chain(span.pieces(4 * _BLOCK_CHARACTERS), [None]):
            if piece and (flaw := span.flaw(piece)):
                yield BadRecord(f"{span.where(line)}: {flaw}")
            elif piece:
                block.append(piece)
                size += len(piece)
            if block and (size >= _BLOCK_CHARACTERS or piece is None):
                yield {"text": "".join(block), CONTINUES: continues, WHERE: span.where(line)}
                block, size, continues = [], 0, True
            line += bool(piece and piece[-1] == "\n")


def _filled_lines(span: Span, start: int) -> Iterator[tuple[Sequence[int], list[str]]]:
    """Blocks of lines with their numbers, without the first `start` lines."""
    first = 1
    for lines in span.lines(limits.RECORD_CHARACTERS):
        if max(map(len, lines)) > limits.RECORD_CHARACTERS:
            at = next(at for at, line in enumerate(lines) if len(line) > limits.RECORD_CHARACTERS)
            raise InputError(f"{span.where(first + at)}: {_TOO_LONG}. Split it")
        numbers: Sequence[int] = range(first, first + len(lines))
        first += len(lines)
        if not all(lines) or any(map(str.isspace, lines)):
            numbers = [number for number, line in zip(numbers, lines, strict=True) if line.strip()]
            lines = list(filter(str.strip, lines))
        if start < len(lines):
            yield numbers[start:], lines[start:]
        start = max(start - len(lines), 0)


@dataclass(frozen=True)
class TextLines:
    span: Span

    def rows(self, start: int = 0) -> Generator[Any]:
        for numbers, lines in _filled_lines(self.span, start):
            for where, line in zip(map(self.span.where, numbers), lines, strict=True):
                flaw = self.span.flaw(line)
                yield BadRecord(f"{where}: {flaw}") if flaw else {"text": line.strip(), WHERE: where}


@dataclass(frozen=True)
class JsonLines:
    span: Span

    def rows(self, start: int = 0) -> Generator[Any]:
        before, _, after = self.span.where(-1).rpartition("-1")
        for numbers, lines in _filled_lines(self.span, start):
            if (rows := _plain_records(lines)) is None:
                yield from map(self._record, lines, map(self.span.where, numbers))
                continue
            for row, number in zip(rows, numbers, strict=True):
                row[WHERE] = f"{before}{number}{after}"
                yield row

    def _record(self, line: str, where: str) -> Any:
        if flaw := self.span.flaw(line):
            return BadRecord(f"{where}: {flaw}")
        try:
            return _row(_DECODER.decode(line), line, where)
        except RecursionError:
            return BadRecord(f"{where}: {_TOO_DEEP}")
        except ValueError as error:
            return BadRecord(f"{where}: it is not valid JSON ({_cause(error)})")


def _plain_records(lines: list[str]) -> list[Row] | None:
    """None if any line needs a closer look. msgspec takes a third of the time of `json`, and is stricter."""
    try:
        rows = list(map(msgspec.json.decode, lines))
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    is_nested = any(max(map(str.rfind, lines, itertools.repeat(bracket))) > 0 for bracket in "{[")
    return None if set(map(type, rows)) != {dict} or (is_nested and any(map(is_too_deep, rows, lines))) else rows


@dataclass(frozen=True)
class JsonValues:
    """An array, or objects one after another over any lines. It is read a record at a time."""

    span: Span

    def rows(self, start: int = 0) -> Generator[Any]:
        yield from itertools.islice(self._records(), start, None)

    def _records(self) -> Iterator[Any]:
        span, decode = self.span, _DECODER.raw_decode
        pieces, text, at, line = span.pieces(1 << 16), "", 0, 1
        in_array, alone = False, True

        def read_more() -> bool:
            nonlocal text, at
            more, size, held = [], 0, len(text) - at
            while (
                size <= max(1 << 16, min(held, limits.RECORD_CHARACTERS - held))
                and (piece := next(pieces, None)) is not None
            ):
                more.append(piece)
                size += len(piece)
            text, at = text[at:] + "".join(more), 0
            return size > 0

        while True:
            gap = _BETWEEN_VALUES.match(text, at)
            assert gap is not None
            line, at = line + gap[0].count("\n"), gap.end()
            if at == len(text):
                if read_more():
                    continue
                if in_array:
                    raise InputError(f"{span.where(line)}: the JSON array is never closed. The file is cut short")
                return
            if text[at] == "[]"[in_array]:
                in_array, alone, at = not in_array, False, at + 1
                continue
            try:
                value, end = decode(text, at)
            except RecursionError:
                raise InputError(f"{span.where(line)}: {_TOO_DEEP}. Flatten it") from None
            except ValueError as error:
                wrong_line = line + text.count("\n", at, getattr(error, "pos", at))
                cut_off = "Unterminated" in str(error) or getattr(error, "pos", 0) >= len(text) - 16
                if len(text) - at > limits.RECORD_CHARACTERS:
                    raise InputError(f"{span.where(line)}: {_TOO_LONG}. Split it") from None
                if cut_off and read_more():
                    continue
                raise InputError(f"{span.where(wrong_line)}: it is not valid JSON ({_cause(error)}). Mend it") from None
            source, where = text[at:end], span.where(line)
            line, at = line + source.count("\n"), end
            if flaw := span.flaw(source):
                yield BadRecord(f"{where}: {flaw}")
            elif alone and (records := _wrapped_records(value)):
                yield from (_row(record, source, f"{where}, record {n}") for n, record in enumerate(records, 1))
            else:
                yield _row(value, source, where)
            alone = False


def is_json_lines(sample: str) -> bool:
    """Whether the file has one record a line. A file of one line is left to JsonValues, which reads any layout."""
    lines = [line.strip() for line in re.split(r"[\r\n]", sample.lstrip("\ufeff")) if line.strip()][:20]
    whole = sum(line[0] + line[-1] in ("{}", '""') for line in lines)
    return len(lines) > 1 and lines[0] != "{" and lines[0][0] != "[" and 2 * whole >= len(lines)


def _wrapped_records(value: Any) -> list[Any]:
    """The records of a file like {"data": [...]}."""
    names = ("data", "rows", "records", "items", "examples", "results", "train")
    lists = [value[name] for name in names if isinstance(value, dict) and isinstance(value.get(name), list)]
    return lists[0] if len(lists) == 1 and all(isinstance(record, dict) for record in lists[0]) else []


def _cause(error: ValueError) -> str:
    return (
        f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if isinstance(error, json.JSONDecodeError)
        else str(error)
    )


def _row(value: Any, source: str, where: str) -> Any:
    if type(value) is str:
        return {"text": value, WHERE: where}
    if type(value) is not dict:
        return BadRecord(f"{where}: a record must be a JSON object, and this is {json.dumps(value)[:40]}")
    if is_too_deep(value, source):
        return BadRecord(f"{where}: {_TOO_DEEP}")
    value[WHERE] = where
    return value


def is_too_deep(value: Any, source: str) -> bool:
    if not isinstance(value, dict | list) or source.count("{") + source.count("[") <= limits.NESTING:
        return False
    level = [value]
    for _ in range(limits.NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True
