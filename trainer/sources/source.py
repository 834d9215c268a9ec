"""The files of one split, as rows: in order for indexing, or as the units of a stream."""

import codecs
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from trainer.data.fingerprint import digest
from trainer.data.stream import Stream, Unit, good_rows
from trainer.errors import BadRecord, InputError, suggestion
from trainer.messages import say
from trainer.sources import binary, tables, text
from trainer.sources.encoding import SAMPLE_BYTES, Span, detect_encoding
from trainer.sources.files import File, files_fingerprint, format_of
from trainer.sources.locate import Located, locate, split_name
from trainer.sources.options import DataConfig
from trainer.sources.rows import WHERE, Row

UNIT_BYTES = 4 << 20
_IMAGES_A_UNIT = 256
_MAGIC = {b"PAR1": "parquet", b"PK\3\4": "xlsx", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}


class Source:
    def __init__(self, files: list[File], located: Located, config: DataConfig, usual: str, by_line: bool) -> None:
        """`usual` is the format of a file whose name and first bytes do not tell."""
        self._config, self._usual, self._by_line = config, usual, by_line
        self._card_names = located.class_names
        self.folder_labels = [located.folder_classes[file] for file in files] if located.folder_classes else None
        self.files = files if config.streaming else [file.downloaded() for file in files]
        self._detected: dict[str, None] = {}
        self.name = f"{files[0]} and {len(files) - 1:,} more" if len(files) > 1 else str(files[0])

    @cached_property
    def fingerprint(self) -> str:
        return files_fingerprint(self.files) + (f"-{digest(self.folder_labels)}" if self.folder_labels else "")

    @cached_property
    def cache_key(self) -> list[Any]:
        config = self._config
        how = [config.format, config.encoding, config.separator, config.skip_bad_rows, self._usual, self._by_line]
        return [digest(file.identity for file in self.files), self.fingerprint, *how]

    @cached_property
    def units(self) -> list[Unit]:
        if self.folder_labels is not None:
            images = list(zip(self.files, self.folder_labels, strict=True))
            # Dealt out like cards, so that each unit holds every class.
            count = -(-len(images) // _IMAGES_A_UNIT) if self._config.streaming else 1
            return [binary.ImageFiles(images[first::count]) for first in range(count)]
        with ThreadPoolExecutor(1 if self.files[0].is_local else 8) as pool:
            units = [unit for units in pool.map(self._units_of, self.files) for unit in units]
        say(f"reading {self.name} as {'; '.join(sorted(self._detected)) or 'empty'}")
        return units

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
    def class_names(self) -> dict[str, list[str]]:
        schema = getattr(self.units[0], "schema", None) if self.units else None
        return (binary.class_names_in(schema()) if schema else {}) or self._card_names

    def file_of(self, row: Row) -> File:
        """A row's place is its file's name, then a line or a row after a comma."""
        name = row[WHERE]
        while name and name not in self._by_name:
            name = name.rpartition(", ")[0]
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, File]:
        return {str(file): file for file in self.files}

    def rows(self, counts: Counter[str]) -> Iterator[Row]:
        return good_rows((row for unit in self.units for row in unit.rows()), self._config.skip_bad_rows, counts)

    def stream(self, prepare: Callable[[list[Any], Counter[str]], Sequence[Any]] | None = None) -> Stream:
        assert self.first_row  # an empty source is refused now
        return Stream(self.units, self.fingerprint, prepare)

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
            file = file.unpacked()
        makers: dict[str, Any] = {"arrow": binary.ArrowFile, "webdataset": binary.Tar, "xlsx": tables.Workbook}
        return binary.row_groups(file) if kind == "parquet" else [makers[kind](file)]

    def _text_units(self, file: File, kind: str) -> list[Unit]:
        config = self._config
        encoding = codecs.lookup(config.encoding or detect_encoding(file, thorough=not config.streaming)).name
        try:
            sample = file.head(SAMPLE_BYTES).decode(encoding, "replace")
        except UnicodeError as error:
            raise InputError(f"{file} is not valid {encoding}: {error}. Give its --encoding") from error
        span, how = Span(file, encoding), f"{encoding}, {file.compression}" if file.compression else encoding
        if kind == "csv":
            given = {"tab": "\t", "\\t": "\t"}.get(config.separator or "", config.separator)
            separator = given or tables.detect_separator(sample)
            self._detected[f"a table ({how}, separator {separator!r})"] = None
            return [tables.Csv(span, separator)]
        if kind == "json" and not text.is_json_lines(sample):
            self._detected[f"JSON ({how})"] = None
            return [text.JsonValues(span)]
        self._detected[f"{'JSON Lines' if kind == 'json' else 'text'} ({how})"] = None
        reader = text.JsonLines if kind == "json" else text.TextLines if self._by_line else text.TextBlocks
        if not (config.streaming and file.can_seek and "\n" in sample and "\n".encode(encoding) == b"\n"):
            return [reader(span)]
        starts = range(0, file.size, UNIT_BYTES)
        return [reader(Span(file, encoding, start, min(start + UNIT_BYTES, file.size))) for start in starts]


Sources = tuple[Source, Source | None]


def open_sources(config: DataConfig, usual: str, by_line: bool = False) -> Sources:
    """The training source, and the validation source if there is one. For scoring, both are --val-data."""

    def source(located: Located, split: str) -> Source:
        return Source(located.splits[split], located, config, usual, by_line)

    def choose(located: Located, where: str, given: str | None, *usual_splits: str) -> str | None:
        names = list(located.splits)
        if given and split_name(given) not in names:
            raise InputError(f"{where} has no split {given!r}, only {', '.join(names)}.{suggestion(given, names)}")
        return split_name(given) if given else next((name for name in usual_splits if name in names), None)

    want_images = usual == "parquet"
    val = None
    if config.val_data is not None:
        other = locate(config.val_data, config.subset if config.val_data == config.data else None, want_images)
        val = source(other, choose(other, config.val_data, config.val_split, "validation", "test", *other.splits) or "")
        if config.data is None:
            return val, val
    if config.data is None:
        raise InputError("--data is missing. Give a file, a folder, a glob, a URL or a Hub name")
    located = locate(config.data, config.subset, want_images)
    only = list(located.splits) if len(located.splits) == 1 else []
    if (split := choose(located, config.data, config.split, "train", *only)) is None:
        raise InputError(f"{config.data} has the splits {', '.join(located.splits)}. Name one with --split")
    usable = (name for name in ("validation", "test") if name != split)
    if val is None and (val_split := choose(located, config.data, config.val_split, *usable)):
        val = source(located, val_split)
    return source(located, split), val
