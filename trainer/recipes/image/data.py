"""Labelled images as rows, indexed or streamed, and their pixels for evaluation."""

import itertools
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image, ImageOps

from trainer import InputError
from trainer.recipes.image.config import ImageConfig
from trainer.recipes.kit import (
    SURVEYED_IMAGES,
    WHERE,
    BadRecord,
    File,
    Levels,
    Numbering,
    Prepared,
    PreparedRows,
    Row,
    SeededTransform,
    Source,
    Tally,
    cached_json,
    cell,
    choose_column,
    columns_of,
    digest,
    files_fingerprint,
    image_reference,
    in_groups,
    label_text,
    levels_of,
    open_image,
    open_sources,
    prepared,
    say,
    sorted_classes,
)

LARGEST_DEFAULT_SIZE = 64
# A JPEG that is decoded at this many times the final size gives the pixels of a whole one, but for rounding.
_UNSEEN_DRAFT = 4
# Scaling all of a longer strip, to keep its middle, could take gigabytes.
_LONGEST_STRIP = 50


class Labelled:
    """Finds the image and the class's name in a source's rows."""

    def __init__(self, source: Source, config: ImageConfig, fallback_names: Sequence[str] = ()) -> None:
        self.source, row = source, source.first_row
        binary = [name for name in columns_of(row) if isinstance(row[name], bytes | dict)]
        self._image = choose_column(row, config.image_column, ("image", "img", "file_name"), "--image-column", binary)
        usual = ("label", "labels", "fine_label", "cls", "class", "target")
        try:
            self._label = choose_column(row, config.label, usual, "--label", source.class_names)
        except InputError as error:
            if source.metadata:
                error.args = (f"{error}. For classes by folder, give --data as a quoted glob of the images alone",)
            raise
        self.names = [label_text(name) for name in source.class_names.get(self._label, fallback_names)]
        self._listed: list[File] | None = None
        if not (config.streaming or source.is_of_images) and isinstance(self._reference(row), File):
            # The rows only name their images, so those files are part of the data.
            named = (listed["image"] for listed in self._every_row())
            self._listed = [file for file in named if isinstance(file, File) and os.path.isfile(file.location)]

    @property
    def key(self) -> list[Any]:
        listed = digest(file.identity for file in self._listed or ())
        return [self.source.cache_key, self._image, self._label, self.names, listed]

    @property
    def fingerprint(self) -> str:
        return self.source.fingerprint + ("" if self._listed is None else f", {files_fingerprint(self._listed)}")

    def _reference(self, row: Row) -> bytes | File | None:
        return image_reference(cell(row, self._image), lambda: self.source.file_of(row))

    def _every_row(self) -> Iterator[Row]:
        return self.source.tally(quiet=True).converted(self.row, self.source.rows())

    def row(self, row: Row, size: int | None = None, levels: Levels = None) -> Row:
        """With a size, the image is decoded now."""
        label = cell(row, self._label)
        if label in (None, "", -1) or isinstance(label, list | dict):
            raise BadRecord(f"{row[WHERE]}: its {self._label!r} is {label!r}, which is not one class")
        label = self.names[label] if type(label) is int and 0 <= label < len(self.names) else label_text(label)
        image = self._reference(row)
        pixels = square(open_image(image, row[WHERE], size, levels), size) if size else image
        return {"image": pixels, "label": label, WHERE: row[WHERE]}

    def classes(self) -> list[str]:
        if self.names or self.source.folder_labels:
            return self.names or sorted_classes(map(label_text, self.source.folder_labels or ()))

        def scan() -> list[str]:
            say(f"reading {self.source.name} once to list its classes")
            return sorted_classes({row["label"] for row in self._every_row()})

        return list(cached_json("classes", self.key, scan))

    def levels(self, is_streamed: bool) -> Levels:
        def scan() -> Levels:
            rows = itertools.islice(self._every_row(), SURVEYED_IMAGES if is_streamed else None)
            return levels_of(row["image"] for row in rows)

        return scan() if is_streamed else cached_json("levels", self.key, scan)

    def survey(self, levels: Levels) -> tuple[int, bool]:
        """A size that suits the first images, and whether they are all grey."""
        sides, grey = [], True
        for row in itertools.islice(self._every_row(), 32):
            try:
                image = open_image(row["image"], row[WHERE], 2 * LARGEST_DEFAULT_SIZE, levels)
            except BadRecord:
                continue  # it is named when its turn comes
            sides.append(min(image.size))
            grey &= bool(np.ptp(np.asarray(image.resize((16, 16))), axis=2).max() <= 2)
        return max(8, min(LARGEST_DEFAULT_SIZE, statistics.median_low(sides or [32]))), grey


def open_labelled(config: ImageConfig, names: Sequence[str] = ()) -> tuple[Labelled, Labelled | None]:
    """The training and validation images. `names` are those of numbered labels, where the data has none."""
    train_source, val_source = open_sources(config, "parquet")
    train = Labelled(train_source, config, names)
    return train, Labelled(val_source, config, train.names) if val_source else None


def square(image: Image.Image, size: int) -> np.ndarray:
    """The middle of the image, scaled to the size."""
    return np.asarray(
        image if image.size == (size, size) else ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)
    )


@dataclass(frozen=True)
class Numbered:
    """Rows with their class's number."""

    labelled: Labelled
    numbering: Numbering
    size: int | None = None
    levels: Levels = None

    def __call__(self, rows: Iterable[Row], tally: Tally) -> list[Row]:
        return list(self.rows(rows, tally))

    def rows(self, rows: Iterable[Row], tally: Tally) -> Iterator[Row]:
        for row in tally.converted(partial(self.labelled.row, size=self.size, levels=self.levels), rows):
            yield row | {"label": self.numbering(row["label"], row[WHERE])}


class StoredImages(PreparedRows):
    """`content` holds the pixels if there is a size, and else the encoded image, unless `path` names its file."""

    SCHEMA = pa.schema({"label": pa.int32(), "content": pa.large_binary(), "path": pa.binary(), "where": pa.binary()})

    def __init__(self, made: Prepared, size: int | None) -> None:
        super().__init__(made)
        self._size, self._labels = size, self.columns["label"].to_numpy()

    @staticmethod
    def stored(row: Row) -> Row:
        image = row["image"]
        path = os.fsencode(image.identity[0]) if isinstance(image, File) else None
        content = None if path else image.tobytes() if isinstance(image, np.ndarray) else image
        return {"label": row["label"], "content": content, "path": path, "where": row[WHERE].encode(errors="replace")}

    def row(self, index: int) -> Row:
        columns = self.columns
        image: Any
        if self._size:
            image = np.ndarray((self._size, self._size, 3), np.uint8, columns["content"][index].as_buffer())
        elif path := columns["path"][index].as_py():
            image = File(os.fsdecode(path))
        else:
            image = columns["content"][index].as_py()
        return {"image": image, "label": int(self._labels[index]), WHERE: columns["where"][index].as_py().decode()}

    def stacked(self, indices: np.ndarray) -> Any:
        if not self._size:
            return None
        content = self.columns["content"]
        pixels = np.frombuffer(bytearray().join(content[index].as_buffer() for index in indices.tolist()), np.uint8)
        images, labels = pixels.reshape(-1, self._size, self._size, 3), self._labels[indices].astype(np.int64)
        return {"image": torch.from_numpy(images), "label": torch.from_numpy(labels)}

    def labels(self, key: str | int) -> Sequence[int]:
        return self._labels.tolist()


def load_images(labelled: Labelled, classes: list[str], config: ImageConfig, levels: Levels) -> Any:
    source, numbering = labelled.source, Numbering(classes)
    if config.streaming:
        return source.stream(Numbered(labelled, numbering))
    # The small net's images are decoded once. A pretrained model's crops need the whole picture each time.
    size = None if config.model else config.size

    def batches(tally: Tally) -> Iterator[dict[str, Any]]:
        rows = map(StoredImages.stored, Numbered(labelled, numbering, size, levels).rows(source.rows(tally), tally))
        return ({name: [row[name] for row in group] for name in group[0]} for group in in_groups(rows))

    made = prepared("images", [labelled.key, classes, size, levels], StoredImages.SCHEMA, batches, config.skip_bad_rows)
    if not len(made.dataset):
        raise InputError(f"{source.name} has no image that can be read")
    images = StoredImages(made, size)
    images.fingerprint = f"{len(images):,} images, {labelled.fingerprint}"
    return images


@dataclass
class Centred(SeededTransform):
    """For evaluation and prediction. `kept` is the share of the shorter side that a pretrained model expects."""

    size: int
    kept: float = 1.0
    levels: Levels = None
    as_stock: bool = False
    """It rounds the sides to whole pixels before it crops, as the processors of `transformers` do."""

    @property
    def larger(self) -> int:
        return round(self.size / self.kept)

    def __call__(self, row: Row, seed: int = 0, epoch: int = 0) -> Row:
        if isinstance(pixels := row["image"], np.ndarray):
            return {"image": pixels, "label": row["label"]}
        size, larger = self.size, self.larger
        image = open_image(pixels, row[WHERE], larger * (_UNSEEN_DRAFT if self.as_stock else 1), self.levels)
        if self.as_stock and max(image.size) < _LONGEST_STRIP * min(image.size):
            width, height = (int(larger * side / min(image.size)) for side in image.size)
            pixels = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
        else:
            pixels = square(image, larger)
        top, left = ((side - size) // 2 for side in pixels.shape[:2])
        return {"image": pixels[top : top + size, left : left + size], "label": row["label"]}
