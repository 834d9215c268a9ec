"""The lines of a text file, or of a range of its bytes."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trainer.errors import InputError
from trainer.storage.files import File

_BLOCK_CHARACTERS = 1 << 16
_UNDECODED = re.compile("[\udc80-\udcff\0]")


@dataclass(frozen=True)
class Span:
    """The lines of a text file that begin in a range of its bytes; by default all."""

    file: File
    encoding: str
    start: int = 0
    end: int | None = None

    def where(self, line: int) -> str:
        return f"{self.file}, line {line}" + (f" after byte {self.start:,}" if self.start else "")

    @contextmanager
    def _text(self, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
        with self.file.open() as content:
            raw = (
                content if self.end is None else io.BufferedReader(_WholeLines(content, self.start, self.end), 1 << 16)
            )
            try:
                yield io.TextIOWrapper(raw, self.encoding, errors="surrogateescape", newline=newline)
            except UnicodeError as error:
                raise InputError(f"{self.file} is not valid {self.encoding}: {error}. Give its --encoding") from error

    def pieces(self, most: int, newline: str | None = None) -> Iterator[str]:
        """Lines that end in \\n whatever ended them; a longer one comes in pieces of `most` characters."""
        with self._text(newline) as text:
            while piece := text.readline(most):
                yield _unmarked(piece) if piece[0] == "\ufeff" or piece[-1] == "\x1a" else piece

    def lines(self, most: int) -> Iterator[list[str]]:
        """Many lines at a time, without their ends. One longer than `most` may be cut, but never that short."""
        with self._text() as text:
            while block := text.read(_BLOCK_CHARACTERS):
                block += text.readline(most + 1)
                lines = block.removesuffix("\n").split("\n")
                yield list(map(_unmarked, lines)) if "\ufeff" in block or "\x1a" in block else lines

    def flaw(self, line: str) -> str | None:
        if ("\0" in line or not line.isascii()) and (found := _UNDECODED.search(line)):
            return f"the byte 0x{ord(found[0]) & 0xFF:02x} is not {self.encoding} text (--encoding names another)"
        return None


def _unmarked(line: str) -> str:
    """Files that were joined have a mark in the middle, and DOS ended files with Ctrl-Z."""
    return line.lstrip("\ufeff").rstrip("\x1a")


class _WholeLines(io.RawIOBase):
    def __init__(self, content: Any, start: int, end: int) -> None:
        self._content, self._left, self._open_line = content, end - start, False
        if start:
            content.seek(start - 1)
            self._left += 1
            while self._left > 0:  # this line belongs to the range before
                passed = content.readline(min(self._left, 1 << 16))
                self._left = self._left - len(passed) if passed else 0
                if passed.endswith(b"\n"):
                    break

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._left > 0:
            data = self._content.read(min(len(buffer), self._left))
            self._left -= len(data)
        else:
            data = self._content.readline(len(buffer)) if self._open_line else b""
        self._open_line = bool(data) and not data.endswith(b"\n")
        buffer[: len(data)] = data
        return len(data)
