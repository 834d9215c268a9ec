"""Labelled images as rows, indexed or streamed, and the transforms that make pixels of them."""

import itertools
import json
import math
import os
import random
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from trainer.data.examples import SeededTransform
from trainer.data.fingerprint import digest
from trainer.data.indexed import Rows
from trainer.data.stream import note_skipped
from trainer.errors import BadRecord, InputError
from trainer.messages import listing, say
from trainer.recipes.classes import class_numbers, label_text, sorted_classes
from trainer.recipes.image.config import ImageConfig
from trainer.sources.blobs import Blobs, cached_blobs
from trainer.sources.cache import cached_json
from trainer.sources.files import File, files_fingerprint
from trainer.sources.images import image_reference, open_image
from trainer.sources.rows import WHERE, Row, cell, choose_column, columns_of
from trainer.sources.source import Source, open_sources

LARGEST_DEFAULT_SIZE = 64


class Labelled:
    """Finds the image and the class's name in a source's rows."""

    def __init__(self, source: Source, config: ImageConfig, fallback_names: Sequence[str] = ()) -> None:
        self.source, self._skip_bad, row = source, config.skip_bad_rows, source.first_row
        binary = [name for name in columns_of(row) if isinstance(row[name], bytes | dict)]
        self._image = choose_column(row, config.image_column, ("image", "img"), "--image-column", binary)
        usual = ("label", "labels", "fine_label", "cls", "class", "target")
        self._label = choose_column(row, config.label, usual, "--label", source.class_names)
        self.names = [label_text(name) for name in source.class_names.get(self._label, fallback_names)]
        self.key, self.fingerprint = [source.cache_key, self._image, self._label, self.names], source.fingerprint
        if not (config.streaming or source.folder_labels) and isinstance(self._reference(row), File):
            # The rows only name their images, so those files are part of the data.
            named = (listed["image"] for listed in self.rows(source.rows(Counter()), Counter()))
            files = [file for file in named if isinstance(file, File) and os.path.isfile(file.location)]
            self.key.append(digest(file.identity for file in files))
            self.fingerprint += f", {files_fingerprint(files)}"

    def _reference(self, row: Row) -> bytes | File | None:
        return image_reference(cell(row, self._image), lambda: self.source.file_of(row))

    def rows(self, rows: Iterable[Row], counts: Counter[str], size: int | None = None) -> Iterator[Row]:
        """With a size, each image is decoded now."""
        for row in rows:
            try:
                label = cell(row, self._label)
                if label in (None, "", -1) or isinstance(label, list | dict):
                    raise BadRecord(f"{row[WHERE]}: its {self._label!r} is {label!r}, which is not one class")
                label = self.names[label] if type(label) is int and 0 <= label < len(self.names) else label_text(label)
                image = self._reference(row)
                pixels = square(open_image(image, row[WHERE], size), size) if size else image
                yield {"image": pixels, "label": label, WHERE: row[WHERE]}
            except BadRecord as bad:
                if not self._skip_bad:
                    raise bad.refusal() from None
                note_skipped(str(bad), counts)

    def classes(self) -> list[str]:
        if self.names or self.source.folder_labels:
            return self.names or sorted_classes(map(label_text, self.source.folder_labels or ()))

        def scan() -> list[str]:
            say(f"reading {self.source.name} once to list its classes")
            return sorted_classes({row["label"] for row in self.rows(self.source.rows(Counter()), Counter())})

        return list(cached_json("classes", self.key, scan))

    def survey(self) -> tuple[int, bool]:
        """A size that suits the first images, and whether they are all grey."""
        sides, grey = [], True
        for row in itertools.islice(self.rows(self.source.rows(Counter()), Counter()), 32):
            try:
                image = open_image(row["image"], row[WHERE], 2 * LARGEST_DEFAULT_SIZE)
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


@dataclass
class Numbering:
    classes: list[str]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return class_numbers(self.classes)

    def __call__(self, label: str, where: str) -> int:
        if (number := self._numbers.get(label, self._numbers.get(label.casefold()))) is None:
            raise InputError(
                f"{where} is of the class {label!r}, which training does not have (it has {listing(self.classes)}). "
                "Add that class to the training data, or take it out here"
            )
        return number


class StoredImages(Rows):
    """A blob is a class number, then pixels and their origin; or else a line with the origin, and the file."""

    def __init__(self, blobs: Blobs, size: int | None, fingerprint: str) -> None:
        super().__init__(blobs)
        self._size, self.fingerprint, self.counts = size, fingerprint, blobs.counts

    def row(self, index: int) -> Row:
        blob = self.data[index]
        label = int.from_bytes(blob[:4], "little")
        if self._size:
            pixels = np.ndarray((self._size, self._size, 3), np.uint8, blob, 4)
            return {"image": pixels, "label": label, WHERE: str(blob[4 + pixels.size :], "utf-8", "replace")}
        header, _, content = bytes(blob[4:]).partition(b"\n")
        where, path = json.loads(header)
        return {"image": File(path) if path else content or None, "label": label, WHERE: where}

    def labels(self, key: str | int) -> Sequence[int]:
        return [int.from_bytes(self.data[index][:4], "little") for index in range(len(self))]


def load_images(labelled: Labelled, classes: list[str], config: ImageConfig) -> Any:
    source, numbering = labelled.source, Numbering(classes)

    def numbered(rows: Iterable[Row], counts: Counter[str], size: int | None = None) -> Iterator[Row]:
        return (row | {"label": numbering(row["label"], row[WHERE])} for row in labelled.rows(rows, counts, size))

    if config.streaming:
        return source.stream(lambda rows, counts: list(numbered(rows, counts)))
    # The small net's images are decoded once. A pretrained model's crops need the whole picture each time.
    size = None if config.model else config.size

    def blobs(counts: Counter[str]) -> Iterator[bytes]:
        for row in numbered(source.rows(counts), counts, size):
            label, image = row["label"].to_bytes(4, "little"), row["image"]
            if size:
                yield label + image.tobytes() + row[WHERE].encode(errors="replace")
            else:
                path = image.identity[0] if isinstance(image, File) else None
                yield label + json.dumps([row[WHERE], path]).encode() + b"\n" + (b"" if path else image or b"")

    stored = cached_blobs("images", [labelled.key, classes, size], blobs)
    if not len(stored):
        raise InputError(f"{source.name} has no image that can be read")
    return StoredImages(stored, size, f"{len(stored):,} images, {labelled.fingerprint}")


@dataclass
class Centred(SeededTransform):
    """For evaluation and prediction. `kept` is the share of the shorter side that a pretrained model expects."""

    size: int
    kept: float = 1.0

    def __call__(self, row: Row, seed: int = 0, epoch: int = 0) -> Row:
        if isinstance(pixels := row["image"], np.ndarray):
            return {"image": pixels, "label": row["label"]}
        larger = round(self.size / self.kept)
        margin, pixels = (larger - self.size) // 2, square(open_image(pixels, row[WHERE], larger), larger)
        return {"image": pixels[margin : margin + self.size, margin : margin + self.size], "label": row["label"]}


class CropAndFlip(SeededTransform):
    """Shifts by up to a sixteenth of the side, mirroring at the edge."""

    def __init__(self, size: int, flip: bool) -> None:
        self._centred, self._flip, reach = Centred(size), flip, max(1, size // 16)
        padded = np.pad(np.arange(size), reach, mode="reflect")
        self._shifts = [padded[start : start + size] for start in range(2 * reach + 1)]

    def __call__(self, row: Row, seed: int = 0, epoch: int = 0) -> Row:
        seed, down = divmod(seed, len(self._shifts))
        seed, across = divmod(seed, len(self._shifts))
        columns = self._shifts[across][:: -1 if self._flip and seed % 2 else 1]
        return {
            "image": self._centred(row)["image"].take(self._shifts[down], 0).take(columns, 1),
            "label": row["label"],
        }


@dataclass
class RandomResizedCrop(SeededTransform):
    size: int
    flip: bool

    def __call__(self, row: Row, seed: int = 0, epoch: int = 0) -> Row:
        draw, image = random.Random(seed), open_image(row["image"], row[WHERE], 2 * self.size)
        area, aspect = image.width * image.height * draw.uniform(0.5, 1), math.exp(draw.uniform(-0.29, 0.29))
        width, height = min(image.width, math.sqrt(area * aspect)), min(image.height, math.sqrt(area / aspect))
        left, top = draw.random() * (image.width - width), draw.random() * (image.height - height)
        box = (left, top, min(left + width, image.width), min(top + height, image.height))
        pixels = np.asarray(image.resize((self.size, self.size), Image.Resampling.BICUBIC, box))
        return {"image": pixels[:, ::-1] if self.flip and draw.random() < 0.5 else pixels, "label": row["label"]}
