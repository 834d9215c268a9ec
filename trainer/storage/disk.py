"""Writes that a kill or a power cut leaves either undone or whole."""

import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from trainer.storage.locations import Location, RemotePath
from trainer.storage.shared_disk import flush_to_disk

P = TypeVar("P", bound=Location)

# Marks a file or folder that is on its way in or out. Whoever holds the run's lock may delete it.
SCRATCH = ".scratch-"


def flush(path: Location) -> None:
    if isinstance(path, Path):
        flush_to_disk(path)


def scratch_for(path: P, role: str = "new") -> P:
    return cast(P, path.with_name(f"{SCRATCH}{role}-{path.name}"))


def unused_name(path: P, suffix: str = "") -> P:
    """Beside `path`, and with a number if it has to be."""
    names = (f"{path.name}{suffix}{f'-{number}' * (number > 1)}" for number in itertools.count(1))
    return cast(P, next(other for name in names if not (other := path.with_name(name)).exists()))


def publish(scratch: Path, path: Path) -> None:
    flush(scratch)
    os.replace(scratch, path)
    flush(path.parent)


def write_text(path: Path, text: str) -> None:
    scratch_for(path).write_text(text, encoding="utf-8")
    publish(scratch_for(path), path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Location) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def remove_folder(path: Path) -> None:
    """It loses its name first, so that a half-deleted folder never looks whole."""
    os.replace(path, scratch_for(path, "old"))
    shutil.rmtree(scratch_for(path, "old"), ignore_errors=True)


def path_within(folder: Path, name: Path | str) -> Path:
    """With the folders between them made. Never `folder` or its parents, which may be a run's that has been moved."""
    for between in reversed(Path(name).parents[:-1]):
        (folder / between).mkdir(exist_ok=True)
    return folder / name


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Fill the folder that this yields, and it then replaces `path`."""
    scratch = scratch_for(path)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()  # never its parent, which may be a run folder that someone has moved
    try:
        yield scratch
        for inner in scratch.rglob("*"):
            flush(inner)
        if path.exists():
            remove_folder(path)
        publish(scratch, path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def sweep(folder: Location) -> None:
    """Delete what a killed job left half done."""
    for leftover in folder.glob(f"{SCRATCH}*"):
        if isinstance(leftover, RemotePath):
            leftover.remove_tree() if leftover.is_dir() else leftover.unlink()
        elif leftover.is_dir() and not leftover.is_symlink():
            shutil.rmtree(leftover)
        else:
            leftover.unlink()
