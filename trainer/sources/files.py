"""One data file, wherever it lies and however it is compressed."""

import bz2
import gzip
import io
import lzma
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from trainer.errors import InputError
from trainer.sources import remote
from trainer.sources.cache import cached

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
_MAGIC = {b"\x1f\x8b": "gzip", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_WHOLE_HASH_BYTES, _SAMPLED_FILES, _SAMPLE_BYTES = 1 << 30, 64, 1 << 16


def format_of(name: str) -> str | None:
    path = PurePosixPath(remote.shown(name).lower() if "://" in name else name.lower())
    return FORMATS.get(path.with_suffix("").suffix if path.suffix in _COMPRESSED_SUFFIXES else path.suffix)


@dataclass(frozen=True)
class File:
    location: str
    shown_as: str | None = None
    """For a copy in the cache, where it came from."""

    def __str__(self) -> str:
        return self.shown_as or (self.location if self.is_local else remote.shown(self.location))

    @property
    def is_local(self) -> bool:
        return "://" not in self.location

    @property
    def _is_http(self) -> bool:
        return self.location.startswith(("http://", "https://"))

    @cached_property
    def _facts(self) -> tuple[int, Any, bool]:
        """Size, version, and whether seeking is cheap."""
        if self._is_http:
            return remote.probe(self.location)
        with self._readable():
            if self.is_local:
                status = os.stat(self.location)
                return status.st_size, status.st_mtime_ns, True
            import fsspec

            system, path = fsspec.url_to_fs(self.location)
            return system.size(path), system.ukey(path), True

    @property
    def size(self) -> int:
        return self._facts[0]

    @property
    def can_seek(self) -> bool:
        return self._facts[2] and self.compression is None

    @property
    def identity(self) -> list[Any]:
        """Changes when the file does: a key for caches."""
        return [os.path.abspath(self.location) if self.is_local else str(self), *self._facts[:2]]

    @cached_property
    def compression(self) -> str | None:
        """By its first bytes, since names lie."""
        with self.open_raw() as raw:
            start = raw.read(10)
        if start[:3] == b"BZh" and start[4:] == b"1AY&SY":
            return "bz2"
        if start[:4] == b"PK\3\4" and str(self).lower().endswith(".zip"):
            return "zip"
        return next((name for magic, name in _MAGIC.items() if start.startswith(magic)), None)

    @contextmanager
    def _readable(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ImportError) as error:
            raise InputError(f"cannot read {self}: {getattr(error, 'strerror', None) or error}") from error

    def open_raw(self) -> Any:
        if self._is_http:
            return io.BufferedReader(remote.RemoteFile(self.location, self.size, self._facts[1]), 1 << 16)
        with self._readable():
            if self.is_local:
                return open(self.location, "rb")
            import fsspec

            return fsspec.open(self.location, "rb").open()

    @contextmanager
    def open(self) -> Iterator[Any]:
        """The decompressed bytes. Damage that reading runs into is reported with the file's name."""
        with self.open_raw() as raw:
            try:
                with self._decompressed(raw) as content:
                    yield content
            except (OSError, EOFError, zlib.error, lzma.LZMAError, RuntimeError) as error:
                raise InputError(f"{self} is damaged or cut short: {error}. Get a sound copy") from error

    def _decompressed(self, raw: Any) -> Any:
        match self.compression:
            case "gzip":
                return gzip.open(raw)
            case "bz2":
                return bz2.open(raw)
            case "xz":
                return lzma.open(raw)
            case "zstd" | "lz4" as codec:
                import pyarrow as pa

                return io.BufferedReader(pa.CompressedInputStream(pa.PythonFile(raw, "r"), codec))
            case "zip":
                return _only_member(self, raw)
        return raw

    def head(self, size: int) -> bytes:
        with self.open() as content:
            return bytes(content.read(size))

    def downloaded(self) -> "File":
        return self if self.is_local else self._copied("download", self.open_raw)

    def unpacked(self) -> "File":
        return self._copied("unpacked", self.open)

    def _copied(self, kind: str, opener: Callable[[], Any]) -> "File":
        def fill(folder: Path) -> None:
            with (folder / "file").open("wb") as copy, opener() as source:
                shutil.copyfileobj(source, copy, 1 << 20)

        return File(str(cached(kind, self.identity, fill) / "file"), str(self))


def _only_member(file: File, raw: Any) -> Any:
    import zipfile

    try:
        archive = zipfile.ZipFile(raw)
    except zipfile.BadZipFile as error:
        raise OSError(str(error)) from error
    members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if len(members) != 1:
        raise InputError(f"{file} holds {len(members)} files. Unpack it and give the folder")
    return archive.open(members[0])


def files_fingerprint(files: Sequence[File]) -> str:
    """Sizes and content, never names: all of up to 1 GiB of local files, else samples from evenly spaced ones."""
    hasher, total = xxhash.xxh3_64(), sum(file.size for file in files)
    hasher.update(repr([file.size for file in files]).encode())
    whole = total <= _WHOLE_HASH_BYTES and all(file.is_local for file in files)
    for file in files if whole else files[:: -(-len(files) // _SAMPLED_FILES)]:
        with file.open_raw() as raw:
            if whole:
                for block in iter(lambda: raw.read(1 << 20), b""):
                    hasher.update(block)
                continue
            for start in (0, file.size // 2, max(0, file.size - _SAMPLE_BYTES)) if file.is_local else (0,):
                raw.seek(start)
                hasher.update(raw.read(_SAMPLE_BYTES))
    return f"{total:,} bytes, {hasher.hexdigest()}"
