"""Byte strings by number, in one memory-mapped file: the index over prepared data."""

import mmap
from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainer.checkpoint import disk
from trainer.sources.cache import cached


class Blobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return Blobs, (self._folder,)  # a spawned worker maps the file for itself

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.frombuffer(_mapped(self._folder / "ends.bin"), np.int64)

    @cached_property
    def joined(self) -> memoryview:
        return _mapped(self._folder / "data.bin")

    @property
    def counts(self) -> Counter[str]:
        """What was skipped, dropped or cut while they were made."""
        return Counter(disk.read_json(self._folder / "counts.json"))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> memoryview:
        return self.joined[self._ends[index] : self._ends[index + 1]]


def cached_blobs(kind: str, key: Any, make: Callable[[Counter[str]], Iterable[bytes]]) -> Blobs:
    def fill(folder: Path) -> None:
        counts: Counter[str] = Counter()
        ends = array("q", [0])
        with (folder / "data.bin").open("wb") as file:
            for blob in make(counts):
                ends.append(ends[-1] + file.write(blob))
        (folder / "ends.bin").write_bytes(ends.tobytes())
        disk.write_json(folder / "counts.json", counts)

    return Blobs(cached(kind, key, fill))


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")
