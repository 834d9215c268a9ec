"""Parquet, Arrow, WebDataset tars, and images in folders."""

import itertools
import json
import tarfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import msgspec

from trainer.errors import BadRecord, InputError
from trainer.sources import limits
from trainer.sources.arrow_headers import first_row_above
from trainer.sources.rows import WHERE, Row
from trainer.sources.text import is_too_deep
from trainer.storage.files import FORMATS, File

_BATCH_ROWS, _BATCH_BYTES, _REPEATED_BYTES = 512, 8 << 20, 64 << 20


@contextmanager
def _arrow_errors(file: File, kind: str) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError, msgspec.DecodeError) as error:
        raise InputError(
            f"{file} is not a sound {kind} file: {error}. Get a whole copy, or give its --format"
        ) from error


@contextmanager
def _parquet(file: File) -> Iterator[Any]:
    import pyarrow.parquet as pq

    with _arrow_errors(file, "Parquet"), file.open(buffer_bytes=1 << 12) as content:
        # Page by page, so that a huge row group is no burden.
        footer, at_once = _footer(file, file.version), 1 << 20 if file.is_local else 8 << 20
        yield pq.ParquetFile(
            content, metadata=footer, buffer_size=at_once, pre_buffer=False, page_checksum_verification=True
        )


@lru_cache(maxsize=16)
def _footer(file: File, _version: Any) -> Any:
    """It lists every row group, so parsing it for each of them would take quadratic time."""
    import pyarrow.parquet as pq

    with file.open(buffer_bytes=1 << 12) as content:
        return pq.read_metadata(content)


def _numbered(batches: Iterable[Any], file: File, first: int, start: int) -> Iterator[Row]:
    number, name = first, str(file)
    for batch in batches:
        _refuse_too_wide(batch.num_columns, file)
        if batch.nbytes > limits.RECORD_BYTES * max(len(batch), 1):
            raise _too_large(file, number)
        passed = min(max(first + start - number, 0), len(batch))
        for offset in range(passed, len(batch), _BATCH_ROWS):
            for at, row in enumerate(batch.slice(offset, _BATCH_ROWS).to_pylist(), number + offset + 1):
                row[WHERE] = f"{name}, row {at}"
                yield row
        number += len(batch)


def _refuse_too_wide(columns: int, file: File) -> None:
    if columns > limits.COLUMNS:
        raise InputError(f"{file} has {limits.TOO_WIDE}. Keep a vector in one column")


def _too_large(file: File, first: int) -> InputError:
    return InputError(f"{file}: the rows from {first + 1} on exceed {limits.TOO_LARGE} each. Split them")


class _Info(msgspec.Struct):
    features: dict[str, Any] | None = None


class _Notes(msgspec.Struct):
    info: _Info = msgspec.field(default_factory=_Info)


def features_in(schema: Any) -> dict[str, dict[str, Any]]:
    """What `datasets` notes in the schema about each column, such as its class names, or that it holds images."""
    notes = msgspec.json.decode((schema.metadata or {}).get(b"huggingface", b"{}"), type=_Notes)
    return {column: kind for column, kind in (notes.info.features or {}).items() if isinstance(kind, dict)}


def _checked(schema: Any) -> Any:
    """Damaged notes would else fail only where they are used."""
    msgspec.convert([kind.get("names") for kind in features_in(schema).values()], list[list[Any] | None])
    return schema


@dataclass(frozen=True)
class RowGroup:
    file: File
    index: int
    first_row: int
    batch_rows: int

    def rows(self, start: int = 0) -> Generator[Any]:
        with _parquet(self.file) as parquet:
            repeats = _REPEATED_BYTES // _largest_dictionary(parquet.metadata.row_group(self.index))
            batches = parquet.iter_batches(max(1, min(self.batch_rows, repeats)), [self.index], use_threads=False)
            yield from _numbered(batches, self.file, self.first_row, start)

    def schema(self) -> Any:
        with _parquet(self.file) as parquet:
            return _checked(parquet.schema_arrow)


def _largest_dictionary(group: Any) -> int:
    """Of the columns that are little else. Their size counts a value once, though every row may repeat a large one."""
    sizes = (
        column.total_uncompressed_size
        for column in map(group.column, range(group.num_columns))
        if column.has_dictionary_page
        and 2 * (column.data_page_offset - column.dictionary_page_offset) > column.total_compressed_size
    )
    return max([1, *sizes])


def row_groups(file: File) -> list[RowGroup]:
    with _parquet(file) as parquet:
        _refuse_too_wide(len(parquet.schema_arrow), file)
        groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
    units, first = [], 0
    for index, group in enumerate(groups):
        if group.num_rows:
            row_bytes = group.total_byte_size // group.num_rows
            if row_bytes > limits.RECORD_BYTES:
                raise _too_large(file, first)
            units.append(RowGroup(file, index, first, max(1, min(_BATCH_ROWS, _BATCH_BYTES // (row_bytes + 1)))))
        first += group.num_rows
    return units


def _validated(batch: Any) -> Any:
    """pyarrow trusts the offsets in a file, and would crash on damaged ones."""
    batch.validate(full=True)
    return batch


@dataclass(frozen=True)
class ArrowFile:
    file: File

    @contextmanager
    def _reader(self) -> Iterator[Any]:
        import pyarrow as pa

        file = self.file
        with _arrow_errors(file, "Arrow"), file.open() as content:  # mapped, a file that is cut would end the process
            yield (pa.ipc.open_file if file.head(6) == b"ARROW1" else pa.ipc.open_stream)(content)

    def rows(self, start: int = 0) -> Generator[Any]:
        self._refuse_large_rows()
        with self._reader() as reader:
            batches = (
                map(reader.get_batch, range(reader.num_record_batches)) if hasattr(reader, "get_batch") else reader
            )
            yield from _numbered(map(_validated, batches), self.file, 0, start)

    def _refuse_large_rows(self) -> None:
        """pyarrow unpacks a batch whole. On a server, looking ahead would take a request for each."""
        if self.file.is_local and self.file.can_seek:
            with self.file.open(buffer_bytes=1 << 12) as content:
                if (first := first_row_above(limits.RECORD_BYTES, content)) is not None:
                    raise _too_large(self.file, first)

    def schema(self) -> Any:
        with self._reader() as reader:
            return _checked(reader.schema)


class _Header(tarfile.TarInfo):
    """tarfile reads a long name, or a member's further attributes, whole and unasked."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Self:
        header = super().frombuf(buf, encoding, errors)
        if header.size > limits.RECORD_BYTES and not header.isfile():
            raise tarfile.ReadError(f"a member's header exceeds {limits.TOO_LARGE}")
        return header


@dataclass(frozen=True)
class Tar:
    """WebDataset: the members that share a name up to its first dot are one row, and their endings its columns."""

    file: File

    def rows(self, start: int = 0) -> Generator[Any]:
        with self.file.open() as content:
            try:
                mode: Any = "r:" if self.file.can_seek else "r|"
                archive = tarfile.open(fileobj=content, mode=mode, tarinfo=_Header)  # noqa: SIM115
                groups = itertools.groupby(self._members(archive), key=lambda member: _split_name(member.name)[0])
                for key, members in itertools.islice(groups, start, None):
                    yield self._row(archive, key, members)
            except tarfile.TarError as error:
                raise InputError(f"{self.file} is not a sound tar file: {error}. Get a whole copy") from error

    def _members(self, archive: Any) -> Iterator[tarfile.TarInfo]:
        while (member := archive.next()) is not None:
            archive.members.clear()  # tarfile would remember every one
            if member.isfile() and not member.name.rpartition("/")[2].startswith("."):
                yield member
        if archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:  # tarfile takes a cut for the end
            raise tarfile.ReadError("it is cut short")

    def _row(self, archive: Any, key: str, members: Iterable[tarfile.TarInfo]) -> Any:
        row: Row = {WHERE: f"{self.file}, sample {key}"}
        size = 0
        for member in members:
            if (size := size + member.size) > limits.RECORD_BYTES:
                raise InputError(f"{self.file}: with {member.name}, its sample exceeds {limits.TOO_LARGE}. Remove it")
            ending, data = _split_name(member.name)[1], archive.extractfile(member).read()
            try:
                row |= _decoded(ending, data)
            except RecursionError:
                return BadRecord(f"{self.file}, {member.name}: it is {limits.TOO_DEEP}")
            except ValueError as error:
                return BadRecord(f"{self.file}, {member.name}: it cannot be decoded ({error})")
        return row


def _split_name(name: str) -> tuple[str, str]:
    folder, slash, base = name.rpartition("/")
    stem, _, ending = base.partition(".")
    return folder + slash + stem, ending.lower()


def _decoded(ending: str, data: bytes) -> Row:
    """Anything else stays bytes. In particular .pkl, .pyd and .pth members are never unpickled."""
    if FORMATS.get(f".{ending}") == "image":
        return {"image": data}
    if ending == "json":
        if is_too_deep(value := json.loads(data), data.decode(errors="replace")):
            raise RecursionError
        return (
            {key: item for key, item in value.items() if key != WHERE} if isinstance(value, dict) else {ending: value}
        )
    if ending in ("txt", "text"):
        return {"text": data.decode("utf-8-sig")}
    return {ending: data.decode().strip() if ending in ("cls", "label") else data}


@dataclass(frozen=True)
class ImageFiles:
    """Rows that name their image; it is read when the example is made."""

    images: Sequence[tuple[File, Row]]
    """Each with its other columns."""

    def rows(self, start: int = 0) -> Generator[Any]:
        for file, columns in self.images[start:]:
            yield {"image": file, **columns, WHERE: str(file)}
