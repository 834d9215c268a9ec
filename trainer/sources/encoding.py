"""Which encoding a file has, and its lines as text."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trainer.errors import InputError
from trainer.messages import warn
from trainer.sources.files import File

SAMPLE_BYTES = 1 << 18
_SEARCH_BYTES = 1 << 26
_BLOCK_CHARACTERS = 1 << 16
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LEGACY = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "cp950"]
_UNDECODED = re.compile("[\udc80-\udcff\0]")


def detect_encoding(file: File, thorough: bool) -> str:
    """`thorough` looks past an all-ASCII start for the first bytes that tell."""
    with file.open() as content:
        sample = content.read(SAMPLE_BYTES)
        for mark, name in _MARKS.items():
            if sample.startswith(mark):
                return name
        if b"\0" in sample and (wide := _wide_encoding(sample)):
            return wide
        if sample.count(0) > len(sample) / 100:
            raise InputError(f"{file} is not text: it is full of NUL bytes. Check the file, or give its --format")
        for _ in range(_SEARCH_BYTES // SAMPLE_BYTES if thorough else 0):
            if not sample.isascii() or not (sample := content.read(SAMPLE_BYTES)):
                break
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(sample, final=len(sample) < SAMPLE_BYTES)
    broken = text.count("\ufffd") - sample.count("\ufffd".encode())
    # UTF-8 with a few damaged bytes stays UTF-8, and the damaged lines are named when they are read.
    if broken <= len(text) - len(text.encode("ascii", "ignore")) - broken:
        return "utf-8"
    return _legacy_encoding(file, sample)


def _wide_encoding(sample: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark: the zeros fall in fixed places."""
    for name in ("utf-32-le", "utf-32-be"):
        if (text := sample.decode(name, "replace")).count("\ufffd") <= 1 < len(text) and "\0" not in text:
            return name
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    name = "utf-16-le" if odd > even else "utf-16-be"
    text = sample.decode(name, "replace")
    plausible = text.count("\ufffd") <= 1 and "\0" not in text and re.search("[ \r\n,;\t]", text)
    return name if plausible and max(even, odd) > 4 * min(even, odd) else None


def _legacy_encoding(file: File, sample: bytes) -> str:
    from charset_normalizer import from_bytes

    telling = [
        line for line in sample.splitlines()[: -1 if len(sample) == SAMPLE_BYTES else None] if not line.isascii()
    ]
    evidence = b"\n".join(telling) or sample
    matches = from_bytes(evidence, cp_isolation=_LEGACY, threshold=0.5)
    best = matches.best()
    western = evidence.decode("cp1252", "replace")
    # Western text has its accents one or two at a time among ASCII letters. Other scripts, read as it, come in long
    # runs, and Central European letters turn into signs inside words.
    odd = re.search("\ufffd|[\xc0-\xff]{4}|[a-z][¹³¼¾£¥¯¿ˆ¡¢ƒ‚][a-z]|[\x80-\xff]{5}", western)
    name = "cp1252" if not odd or best is None else best.encoding
    word = re.search(r"\w{0,12}[^\x00-\x7f]\w{0,12}", evidence.decode(name, "replace"))
    warn(f"{file} is not UTF-8. Read as {name} it has {word[0] if word else ''!r}; if that is wrong, give --encoding")
    return name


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
