"""Prepared data on disk, made once and shared by runs and processes. What is damaged is made again."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from trainer import __version__
from trainer.errors import TrainerError
from trainer.messages import warn
from trainer.process import progress
from trainer.storage import disk
from trainer.storage.shared_disk import Lock, look_afresh

_LAYOUT, _DIGESTS = 2, "digests.json"


def cache_root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TRAINER_CACHE") or home / "accelerate-trainer").absolute()


def cached(kind: str, key: Any, fill: Callable[[Path], None]) -> Path:
    """The folder for `key`, which `fill` fills the first time. It appears whole or not at all."""
    name = hashlib.sha256(json.dumps([__version__, _LAYOUT, key]).encode()).hexdigest()[:24]
    folder = cache_root() / f"{kind}-{name}"
    if _is_sound(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _turn_to_fill(folder):
            look_afresh(folder)
            if not _is_sound(folder):  # another process may have made it meanwhile
                if folder.exists():
                    warn(f"the data cache {folder} is damaged, so it is rebuilt")
                with disk.new_folder(folder) as scratch:
                    fill(scratch)
                    disk.write_json(scratch / _DIGESTS, {path.name: _digest(path) for path in scratch.iterdir()})
    except OSError as error:
        raise TrainerError(
            f"cannot write the data cache in {folder.parent}: {error.strerror or error}. "
            "Set TRAINER_CACHE to a folder with room"
        ) from error
    return folder


@contextmanager
def _turn_to_fill(folder: Path) -> Iterator[None]:
    """Another job may be at it for hours, and this one has not stalled as long as that one's files grow."""
    lock, filled = Lock(folder.with_name(f".{folder.name}.lock")), 0
    with progress.waiting_for(f"another process that fills {folder}"):
        while not lock.acquire(1):
            with suppress(OSError):
                before, filled = filled, sum(path.stat().st_size for path in disk.scratch_for(folder).iterdir())
                if filled != before:
                    progress.made()
    try:
        yield
    finally:
        lock.release()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _is_sound(folder: Path) -> bool:
    try:
        digests = dict(disk.read_json(folder / _DIGESTS))
        return bool(digests) and all(_digest(folder / name) == expected for name, expected in digests.items())
    except (OSError, ValueError, TypeError):
        return False


def cached_json(kind: str, key: Any, compute: Callable[[], Any]) -> Any:
    folder = cached(kind, key, lambda scratch: disk.write_json(scratch / "value.json", compute()))
    return disk.read_json(folder / "value.json")
