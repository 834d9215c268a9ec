"""`trainer.source`: what --data takes, as a `datasets` dataset of plain rows."""

import itertools
import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import datasets
import pyarrow as pa

from trainer.data.records import Tally
from trainer.errors import InputError
from trainer.messages import quiet
from trainer.rules import current_rules
from trainer.sources.binary import Tar, features_in
from trainer.sources.images import SURVEYED_IMAGES, Levels, image_reference, levels_of, open_image
from trainer.sources.locate import locate
from trainer.sources.options import DataConfig, Format
from trainer.sources.rows import CONTINUES, WHERE, Row
from trainer.sources.source import Source
from trainer.sources.splits import training_split


def source(
    where: str | os.PathLike[str],
    *,
    split: str | None = None,
    subset: str | None = None,
    streaming: bool = True,
    lines: bool = False,
    format: Format | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    header: bool = True,
    skip_bad_rows: bool = False,
) -> Any:
    """A file, folder, glob, URL or Hub dataset as a `datasets.IterableDataset`, read as --data reads it.

    The options are the flags of the same names. With `streaming=False` it is a `datasets.Dataset`, in memory.
    """
    where = os.fspath(where)
    config = DataConfig(
        streaming=streaming,
        format=format,
        encoding=encoding,
        separator=separator,
        header=header,
        skip_bad_rows=skip_bad_rows,
    )
    config.validate()
    located = locate(where, subset, want_images=None)
    opened = Source(located.splits[training_split(located, where, split)], located, config, "text", lines)
    classes = sorted(set(located.folder_classes.values()))
    features, images = _features(opened, classes), _image_columns(opened)
    numbers = {name: number for number, name in enumerate(classes)}
    levels = None
    if images and current_rules().matches_libraries:  # those of training, so that all splits are scaled alike
        files = located.splits.get("train") or opened.files
        with quiet():
            levels = _levels_in(Source(files, located, replace(config, streaming=True), "text", lines), images)
    stream = opened.dataset(_WithImages(opened, images, numbers, levels) if images else _plain)
    if not streaming:
        return _in_memory(list(stream), features, opened.name)
    # Features that a `.map` declares are trusted. Those of the dataset itself are applied to every row, slowly.
    return stream.map(features=features) if features else stream


def _plain(row: Row) -> Row:
    del row[WHERE]
    row.pop(CONTINUES, None)
    return row


@dataclass(frozen=True)
class _WithImages:
    source: Source
    columns: list[str]
    class_numbers: dict[str, int]
    levels: Levels

    def __call__(self, row: Row) -> Row:
        for name in self.columns:
            if row.get(name) is not None:
                reference = image_reference(row[name], lambda: self.source.file_of(row))
                row[name] = open_image(reference, row[WHERE], levels=self.levels)
        if self.class_numbers:
            row["label"] = self.class_numbers[row["label"]]
        return _plain(row)


def _levels_in(opened: Source, columns: list[str]) -> Levels:
    rows = Tally(skip_bad=True, quiet=True).sound(row for unit in opened.units for row in unit.rows())
    first = itertools.islice(rows, SURVEYED_IMAGES)
    return levels_of(image_reference(row.get(name), partial(opened.file_of, row)) for row in first for name in columns)


def _image_columns(opened: Source) -> list[str]:
    if opened.schema:
        return [name for name, kind in features_in(opened.schema).items() if kind.get("_type") == "Image"]
    return ["image"] if opened.is_of_images or any(isinstance(unit, Tar) for unit in opened.units) else []


def _features(opened: Source, classes: list[str]) -> Any:
    """Only where they say more than the rows do."""
    if classes:
        return datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=classes))
    if not opened.schema or not (opened.class_names or _image_columns(opened)):
        return None
    try:
        features = datasets.Features.from_arrow_schema(opened.schema)
        features.update({name: datasets.ClassLabel(names=names) for name, names in opened.class_names.items()})
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"`datasets` cannot read the columns' features in {opened.name} ({error}). If a newer release wrote the "
            "file, upgrade it; else get a sound copy"
        ) from error
    return features


def _in_memory(rows: list[Row], features: Any, name: str) -> Any:
    columns = {column: [row.get(column) for row in rows] for column in {key: None for row in rows for key in row}}
    try:
        return datasets.Dataset.from_dict(columns, features)
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(
            f"a column of {name} holds values of different kinds ({error}). Stream it, and make them alike with .map"
        ) from error
