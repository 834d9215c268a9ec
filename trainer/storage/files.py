"""One data file, wherever it lies and however it is compressed."""

import io
import os
import re
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import filetype
import xxhash

from trainer.credentials import without_credentials
from trainer.errors import DataChanged, InputError, TrainerError
from trainer.storage.cache import cached

FORMATS = {
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".tar", ".tgz"), "webdataset"),
    **dict.fromkeys((".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif"), "image"),
    **dict.fromkeys((".ppm", ".pgm"), "image"),
    ".xlsx": "xlsx",
    ".arrow": "arrow",
}
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
_WHOLE_HASH_BYTES, _SAMPLED_FILES, _SAMPLE_BYTES = 1 << 30, 64, 1 << 16
_SHORT_READS, _LONG_READS = 1 << 12, 1 << 20
# The Hub counts requests. This holds a stream's unit, with the rest of its last line.
_REMOTE_READS = (4 << 20) + (1 << 18)


def format_of(name: str) -> str | None:
    path = PurePosixPath((name.partition("?")[0] if "://" in name else name).lower())
    return FORMATS.get(path.with_suffix("").suffix if path.suffix in _COMPRESSED_SUFFIXES else path.suffix)


@dataclass(frozen=True)
class File:
    """Once it has been looked at, it gives that content or raises DataChanged."""

    location: str
    shown_as: str | None = None
    """For a copy in the cache, where it came from."""
    path: str = field(init=False, compare=False, repr=False)
    """A local file's is absolute, since the program may change its directory."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", os.path.join(os.getcwd(), self.location) if self.is_local else self.location)

    def __str__(self) -> str:
        return self.shown_as or (self.location if self.is_local else without_credentials(self.location))

    def __fspath__(self) -> str:
        return self.path

    @property
    def is_local(self) -> bool:
        return "://" not in self.location

    @cached_property
    def _first_seen(self) -> Any:
        if not self.is_local:
            from trainer.storage.remote import Remote  # its libraries take a while to import

            return Remote(self.location, str(self))
        with self._readable():
            return _Local(self.path, str(self))

    @property
    def size(self) -> int:
        return self._first_seen.size

    @property
    def version(self) -> tuple[int, str | None]:
        return self.size, self._first_seen.version

    @property
    def can_seek(self) -> bool:
        return self._first_seen.can_seek and self.compression is None

    def require_unchanged(self) -> None:
        self._first_seen.require_unchanged()

    @cached_property
    def identity(self) -> list[Any]:
        """Changes when the file does: a key for caches. Where a server names no version, it takes reading the file."""
        where = os.path.normpath(self.path) if self.is_local else self.path
        size, mark = self.version
        return [where, size, mark or _whole_digest([self], xxhash.xxh3_64())]

    @cached_property
    def compression(self) -> str | None:
        """By its first bytes, since names lie. A workbook is a zip too."""
        from fsspec.utils import compressions

        with self.open_raw(_SHORT_READS) as raw:
            ending = getattr(filetype.archive_match(raw.read(512)), "extension", None)
        return None if ending == "zip" and not re.search(r"(?i)\.zip($|\?)", str(self)) else compressions.get(ending)

    @contextmanager
    def _readable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot read {self}: {error.strerror or error}") from error

    def open_raw(self, buffer_bytes: int | None = None) -> Any:
        if not self.is_local:
            from trainer.storage.remote import RemoteFile

            return io.BufferedReader(RemoteFile(self._first_seen), buffer_bytes or _REMOTE_READS)
        self.require_unchanged()
        with self._readable():
            return io.BufferedReader(_LocalFile(self._first_seen), min(buffer_bytes or _LONG_READS, 1 << 16))

    @contextmanager
    def open(self, buffer_bytes: int | None = None) -> Iterator[Any]:
        """The decompressed bytes. Damage that reading runs into is reported with the file's name."""
        from fsspec.compression import compr

        with self.open_raw(buffer_bytes) as raw:
            if self.compression is None:
                with self._readable():
                    yield raw
                return
            try:
                with self._only_member(raw) if self.compression == "zip" else compr[self.compression](raw) as content:
                    yield content
            except (TrainerError, MemoryError):
                raise
            except Exception as error:  # each codec has errors of its own
                raise InputError(f"{self} is damaged or cut short: {error}. Get a sound copy") from error

    def _only_member(self, raw: Any) -> Any:
        """fsspec would take the first without a word."""
        archive = zipfile.ZipFile(raw)
        members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(members) != 1:
            raise InputError(f"{self} holds {len(members)} files. Unpack it and give the folder")
        return archive.open(members[0])

    def head(self, size: int) -> bytes:
        with self.open(max(size, _SHORT_READS)) as content:
            return bytes(content.read(size))

    def local_copy(self, unpacked: bool = False) -> "File":
        def fill(folder: Path) -> None:
            with (folder / "file").open("wb") as copy, self.open() if unpacked else self.open_raw() as content:
                shutil.copyfileobj(content, copy, 8 * _LONG_READS)

        if self.is_local and not unpacked:
            return self
        is_pinned = re.match(r"hf://[^@]+@[0-9a-f]{40}/", self.location)  # so the Hub need not be asked
        key = [self.location if is_pinned else self.identity, unpacked]
        return File(str(cached("copy", key, fill) / "file"), str(self))


class _Local:
    """A file on this machine as it was when the run first looked at it."""

    can_seek = True

    def __init__(self, path: str, name: str) -> None:
        self.path, self._name, status = path, name, os.stat(path)
        self.size, self._modified, self.version = status.st_size, status.st_mtime_ns, str(status.st_mtime_ns)
        self._read: dict[int, tuple[int, int]] = {}
        """The ranges that were read, as their end and checksum by their start."""

    def note_read(self, start: int, stop: int, checksum: int) -> None:
        if stop > self._read.get(start, (start, 0))[0]:
            self._read[start] = stop, checksum

    def require_unchanged(self) -> None:
        """A new date alone, as after a sync, is no change if all that was read is still there."""
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            raise DataChanged(self._name, "was removed") from None
        if status.st_size != self.size or (status.st_mtime_ns != self._modified and not self._holds_what_was_read()):
            raise DataChanged(self._name, "changed")
        self._modified = status.st_mtime_ns

    def _holds_what_was_read(self) -> bool:
        with open(self.path, "rb") as file:
            for start, (stop, checksum) in self._read.copy().items():
                hasher = xxhash.xxh3_64()
                for at in range(file.seek(start), stop, _LONG_READS):
                    hasher.update(file.read(min(_LONG_READS, stop - at)))
                if hasher.intdigest() != checksum:
                    return False
        return True


class _LocalFile(io.FileIO):
    def __init__(self, local: _Local) -> None:
        super().__init__(local.path)
        self._local, self._hasher, self._start, self._stop = local, xxhash.xxh3_64(), 0, 0

    def readinto(self, buffer: Any) -> int | None:
        size = super().readinto(buffer)
        self._check(memoryview(buffer)[: size or 0])
        return size

    def readall(self) -> bytes:
        self._check(content := super().readall())
        return content

    def _check(self, content: Any) -> None:
        if (start := self.tell() - len(content)) != self._stop:  # after a seek
            self._hasher, self._start = xxhash.xxh3_64(), start
        self._hasher.update(content)
        self._stop = start + len(content)
        self._local.note_read(self._start, self._stop, self._hasher.intdigest())
        self._local.require_unchanged()


def _whole_digest(files: Sequence[File], hasher: Any) -> str:
    for file in files:
        with file.open_raw() as raw:
            for block in iter(lambda: raw.read(_LONG_READS), b""):
                hasher.update(block)
    return hasher.hexdigest()


def files_fingerprint(files: Sequence[File]) -> str:
    """Sizes and content, never names: all of up to 1 GiB of local files, else samples from evenly spaced ones."""
    hasher, total = xxhash.xxh3_64(), sum(file.size for file in files)
    hasher.update(repr([file.size for file in files]).encode())
    if total <= _WHOLE_HASH_BYTES and all(file.is_local for file in files):
        return f"{total:,} bytes, {_whole_digest(files, hasher)}"
    for file in files[:: -(-len(files) // _SAMPLED_FILES)]:
        with file.open_raw(_SAMPLE_BYTES) as raw:
            for start in (0, file.size // 2, max(0, file.size - _SAMPLE_BYTES)) if file.is_local else (0,):
                raw.seek(start)
                hasher.update(raw.read(_SAMPLE_BYTES))
    return f"{total:,} bytes, {hasher.hexdigest()}"
