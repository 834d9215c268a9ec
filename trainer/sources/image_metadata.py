"""Images that a metadata.csv, .jsonl or .parquet lists, as `datasets` lays them out."""

import posixpath
from collections.abc import Iterable, Mapping
from typing import Any

from trainer.data.records import Tally
from trainer.errors import BadRecord, InputError
from trainer.messages import say
from trainer.sources.rows import WHERE, Row, choose_column, column_key, columns_of
from trainer.storage.files import File


def listed_images(images: list[File], tables: Mapping[File, Iterable[Any]], tally: Tally) -> list[tuple[File, Row]]:
    """Those of one split, each with its row's other columns. A table may also list other splits' images."""
    by_place, listed = {_place(str(image)): image for image in images}, []
    folders = set(map(posixpath.dirname, by_place))
    for table, rows in tables.items():
        for row in tally.sound(rows):
            naming = [name for name in columns_of(row) if column_key(name).replace(" ", "").endswith("filename")]
            column = choose_column(row, None, ("file_name",), "the header file_name", naming[:1])
            name = str(row[column]).replace("\\", "/")
            if image := by_place.get(place := _place(posixpath.dirname(_place(str(table))), name)):
                listed.append((image, {key: row[key] for key in row if key not in (column, WHERE, "image")}))
            elif posixpath.dirname(place) in folders:
                list(tally.sound([BadRecord(f"{row[WHERE]}: there is no image {name}")]))
    if not listed:
        raise InputError(
            f"no row of {next(iter(tables))} names an image such as {images[0]}. Its file_name must be the path from "
            "the table to the image. For classes by folder, give a quoted glob of the images alone"
        )
    if unlisted := set(images) - {image for image, _ in listed}:
        say(
            f"{len(unlisted):,} image(s) have no row in the metadata, and are left out, such as "
            f"{min(map(str, unlisted))}"
        )
    return listed


def _place(*parts: str) -> str:
    return posixpath.normpath(posixpath.join(*parts).replace("\\", "/"))
