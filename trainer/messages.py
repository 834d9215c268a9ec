"""Lines for the person at the terminal, printed by the main process only."""

import errno
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, redirect_stdout, suppress
from typing import TextIO

from trainer.credentials import without_credentials
from trainer.errors import TrainerError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_quiet = False
_lost_output: OSError | None = None


def printable(text: str) -> str:
    """Text from users' data must not drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def write_line(text: str, stream: TextIO) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    write(printable(text).encode(encoding, "backslashreplace").decode(encoding) + "\n", stream)


def write(text: str, stream: TextIO | None) -> None:
    """A closed pipe or a full disk must not cost a run its checkpoint, so a failure is only noted."""
    global _lost_output
    try:
        if stream is None:
            raise OSError(errno.EBADF, "it is closed")
        if text:
            stream.write(text)
        stream.flush()
    except OSError as error:
        if stream is sys.stdout and (stream is None or stream is not sys.stderr):
            _lost_output = _lost_output or error


def require_written_output() -> None:
    global _lost_output
    if sys.stdout is not None:
        write("", sys.stdout)
    error, _lost_output = _lost_output, None
    if isinstance(error, BrokenPipeError):
        raise error
    if error:
        raise TrainerError(f"cannot write the output: {error.strerror}. Make room, or send it elsewhere")
    flush_or_drop(sys.stderr)


@contextmanager
def output_may_be_lost() -> Iterator[None]:
    global _lost_output
    try:
        yield
    finally:
        _lost_output = None
        flush_or_drop(sys.stdout)


def flush_or_drop(stream: TextIO | None) -> None:
    """Python would try again as it ends, and then exit with 120."""
    try:
        if stream is not None:
            stream.flush()
    except OSError:
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())  # type: ignore[union-attr]


def speaks() -> bool:
    return not _quiet and os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if speaks():
        write_line(text, sys.stdout)


def warn(text: str) -> None:
    if speaks():
        write_line(f"warning: {without_credentials(text)}", sys.stderr)


@contextmanager
def quiet() -> Iterator[None]:
    global _quiet
    before, _quiet = _quiet, True
    try:
        yield
    finally:
        _quiet = before


def tallies(counts: Mapping[str, int]) -> str:
    """A name with a slash, such as unused/id, is about the field that follows it."""

    def in_words(name: str) -> str:
        kind, slash, field = name.partition("/")
        return f"rows with the {kind} field {field}" if slash else name.replace("_", " ")

    return ", ".join(f"{count:,} {in_words(name)}" for name, count in counts.items())


def to_stderr() -> AbstractContextManager[TextIO]:
    """For commands whose standard output is their result."""
    return redirect_stdout(sys.stderr)
