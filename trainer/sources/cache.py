"""Prepared data on disk, made once and shared by runs and processes."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from trainer import __version__
from trainer.checkpoint import disk
from trainer.errors import TrainerError


def cache_root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TRAINER_CACHE") or home / "accelerate-trainer")


def cached(kind: str, key: Any, fill: Callable[[Path], None]) -> Path:
    """The folder for `key`, which `fill` fills the first time. It appears whole or not at all."""
    name = hashlib.sha256(json.dumps([__version__, key]).encode()).hexdigest()[:24]
    folder = cache_root() / f"{kind}-{name}"
    if not folder.exists():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_name(f".{folder.name}.lock")):
                if not folder.exists():
                    with disk.new_folder(folder) as scratch:
                        fill(scratch)
        except OSError as error:
            raise TrainerError(
                f"cannot write the data cache in {folder.parent}: {error.strerror or error}. "
                "Set TRAINER_CACHE to a folder with room"
            ) from error
    return folder


def cached_json(kind: str, key: Any, compute: Callable[[], Any]) -> Any:
    folder = cached(kind, key, lambda scratch: disk.write_json(scratch / "value.json", compute()))
    return disk.read_json(folder / "value.json")
