"""The files of one split: their units, their rows in order, and the `datasets` stream over them."""

import codecs
from collections.abc import Generator, Iterator, Sequence
from functools import cached_property
from multiprocessing.pool import ThreadPool
from typing import Any, Protocol

from trainer.data.fingerprint import digest
from trainer.data.records import Tally
from trainer.data.stream import Prepare, Stream
from trainer.errors import BadRecord, InputError
from trainer.messages import say
from trainer.sources import binary, tables, text, workbook
from trainer.sources.encoding import encoding_of
from trainer.sources.image_metadata import listed_images
from trainer.sources.locate import Located
from trainer.sources.options import DataConfig
from trainer.sources.rows import WHERE, Row
from trainer.sources.spans import Span
from trainer.storage.files import File, files_fingerprint, format_of

UNIT_BYTES = 4 << 20
_IMAGES_A_UNIT = 256
_SAMPLE_BYTES, _SEARCH_BYTES = 1 << 18, 1 << 26
_MAGIC = {b"PAR1": "parquet", b"PK\3\4": "xlsx", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}


class Unit(Protocol):
    """A part of a source that opens by itself."""

    def rows(self, start: int = 0) -> Generator[Any]:
        """The rows from number `start` on, with a BadRecord in place of each corrupt one."""


class Source:
    def __init__(self, files: list[File], located: Located, config: DataConfig, usual: str, by_line: bool) -> None:
        """`usual` is the format of a file whose name and first bytes do not tell."""
        self._config, self._usual, self._by_line = config, usual, by_line
        self._card_names, self.beside = located.class_names, located.beside
        self.folder_labels = [located.folder_classes[file] for file in files] if located.folder_classes else None
        self.files = files if config.streaming else [file.local_copy() for file in files]
        self.metadata = [file.local_copy() for file in located.metadata]
        self._detected: dict[str, None] = {}
        self.name = f"{files[0]} and {len(files) - 1:,} more" if len(files) > 1 else str(files[0])

    @cached_property
    def fingerprint(self) -> str:
        labels = files_fingerprint(self.metadata) if self.metadata else digest(self.folder_labels or ())
        return files_fingerprint(self.files) + (f"-{labels}" if self.is_of_images else "")

    @property
    def is_of_images(self) -> bool:
        """Whether its files are."""
        return bool(self.folder_labels or self.metadata)

    @cached_property
    def cache_key(self) -> list[Any]:
        config = self._config
        how = [config.format, config.encoding, config.separator, config.skip_bad_rows, self._usual, self._by_line]
        how += [] if config.header else ["no header"]
        return [digest(file.identity for file in self.files), self.fingerprint, *how]

    @cached_property
    def units(self) -> list[Unit]:
        if self.is_of_images:
            images = self._images()
            for file in self.files:
                if file.is_local:
                    file.require_unchanged()  # from now on
            # Dealt out like cards, so that each unit holds every class.
            count = -(-len(images) // _IMAGES_A_UNIT) if self._config.streaming else 1
            return [binary.ImageFiles(images[first::count]) for first in range(count)]
        if self.files[0].is_local:
            units = [unit for file in self.files for unit in self._units_of(file)]
        else:
            with ThreadPool(8) as pool:  # unlike an executor, it does not wait for a stalled thread when it is left
                units = [unit for units in pool.imap(self._units_of, self.files) for unit in units]
        say(f"reading {self.name} as {'; '.join(sorted(self._detected)) or 'empty'}")
        return units

    def _images(self) -> list[tuple[File, Row]]:
        if self.folder_labels:
            return [(file, {"label": name}) for file, name in zip(self.files, self.folder_labels, strict=True)]
        tables = {file: (row for unit in self._units_of(file) for row in unit.rows()) for file in self.metadata}
        return listed_images(self.files, tables, self.tally())

    @cached_property
    def first_row(self) -> Row:
        rows = (row for unit in self.units for row in unit.rows())
        bad = None
        for row in rows:
            if not isinstance(row, BadRecord):
                return dict(row)
            if not self._config.skip_bad_rows:
                raise row.refusal()
            bad = bad or row
        raise InputError(
            f"{self.name} has no sound record: {bad}" if bad else f"{self.name} is empty. Give data with rows"
        )

    @cached_property
    def schema(self) -> Any:
        """Only Parquet and Arrow files have one."""
        return self.units[0].schema() if self.units and hasattr(self.units[0], "schema") else None

    @cached_property
    def class_names(self) -> dict[str, list[str]]:
        features = binary.features_in(self.schema) if self.schema else {}
        return {column: kind["names"] for column, kind in features.items() if "names" in kind} or self._card_names

    def names_in_lists(self, column: str) -> list[str]:
        """Of the classes, where the column holds lists of them."""
        inner = (binary.features_in(self.schema) if self.schema else {}).get(column, {}).get("feature")
        return list(inner.get("names") or []) if isinstance(inner, dict) else []

    def file_of(self, row: Row) -> File:
        """A row's place is its file's name, then a line or a row after a comma."""
        name = row[WHERE]
        while name and name not in self._by_name:
            name = name.rpartition(", ")[0]
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, File]:
        return {str(file): file for file in self.files}

    def tally(self, quiet: bool = False) -> Tally:
        return Tally(self._config.skip_bad_rows, quiet)

    def rows(self, tally: Tally | None = None) -> Iterator[Row]:
        """Without a tally, what is skipped is left for a later pass to name."""
        return (tally or self.tally(quiet=True)).sound(row for unit in self.units for row in unit.rows())

    def dataset(self, finish: Any = None) -> Any:
        """A `datasets.IterableDataset` with one shard a unit. `finish` makes the last changes to each row."""
        from trainer.data.pipeline import dataset_over

        assert self.first_row  # an empty source is refused now
        return dataset_over(self, finish)

    def stream(self, prepare: Prepare) -> Stream:
        from trainer.data.pipeline import shards_of

        return Stream(shards_of(self.dataset()), prepare)

    def _units_of(self, file: File) -> Sequence[Unit]:
        if not (start := file.head(512) if file.size else b""):
            return []
        if start.startswith(b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{file} is an old or encrypted Excel workbook. Save it as xlsx or CSV")
        if start.startswith(b"version https://git-lfs"):
            raise InputError(f"{file} is a Git LFS pointer and not the data. Fetch it with `git lfs pull`")
        by_content = next((kind for magic, kind in _MAGIC.items() if start.startswith(magic)), None)
        by_content = "webdataset" if start[257:262] == b"ustar" else by_content
        by_name = format_of(str(file))
        # Spreadsheets save their tab-separated text as .txt.
        by_name = "csv" if (by_name, self._usual) == ("text", "csv") else by_name
        kind = self._config.format or by_content or by_name or self._usual
        if kind in ("text", "json", "csv"):
            return self._text_units(file, kind)
        self._detected[kind] = None
        if kind == "image":
            raise InputError(f"{file} is one image. Give a folder that holds a folder of images for each class")
        if kind != "webdataset" and file.compression:  # these are not read from front to back
            file = file.local_copy(unpacked=True)
        if kind == "xlsx":
            return [workbook.Workbook(file, self._config.header)]
        makers: dict[str, Any] = {"arrow": binary.ArrowFile, "webdataset": binary.Tar}
        return binary.row_groups(file) if kind == "parquet" else [makers[kind](file)]

    def _text_units(self, file: File, kind: str) -> list[Unit]:
        config = self._config
        start = file.head(_SAMPLE_BYTES)
        encoding = codecs.lookup(config.encoding or encoding_of(self._telling_part(file, start), str(file))).name
        try:
            sample = start.decode(encoding, "replace")
        except UnicodeError as error:
            raise InputError(f"{file} is not valid {encoding}: {error}. Give its --encoding") from error
        span, how = Span(file, encoding), f"{encoding}, {file.compression}" if file.compression else encoding
        if kind == "csv":
            given = {"tab": "\t", "\\t": "\t"}.get(config.separator or "", config.separator)
            separator = given or tables.detect_separator(sample)
            self._detected[f"a table ({how}, separator {separator!r})"] = None
            return [tables.Csv(span, separator, config.header)]
        if kind == "json" and not text.is_json_lines(sample):
            self._detected[f"JSON ({how})"] = None
            return [text.JsonValues(span)]
        self._detected[f"{'JSON Lines' if kind == 'json' else 'text'} ({how})"] = None
        reader = text.JsonLines if kind == "json" else text.TextLines if self._by_line else text.TextBlocks
        if not (config.streaming and file.can_seek and "\n" in sample and "\n".encode(encoding) == b"\n"):
            return [reader(span)]
        starts = range(0, file.size, UNIT_BYTES)
        return [reader(Span(file, encoding, start, min(start + UNIT_BYTES, file.size))) for start in starts]

    def _telling_part(self, file: File, start: bytes) -> bytes:
        """Indexed data is read whole anyway, so it can be searched past an all-ASCII start."""
        if self._config.streaming or not start.isascii() or b"\0" in start:
            return start
        with file.open() as content:
            blocks = (content.read(_SAMPLE_BYTES) for _ in range(_SEARCH_BYTES // _SAMPLE_BYTES))
            return next((block.replace(b"\0", b"") for block in blocks if not block.isascii()), start)
