"""Reads any part of any tensor, whichever way the checkpoint's writers had divided it."""

import json
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer import tree
from trainer.checkpoint.index import Layout, index_of, parts_within
from trainer.checkpoint.manifest import MANIFEST, STATE, rank_files
from trainer.checkpoint.tensor_file import CODES, DTYPES, TensorFile
from trainer.errors import InputError
from trainer.formats.checkpoints import upgrade_state
from trainer.lazy.stored import Stored
from trainer.parallel.piece import Piece
from trainer.storage.disk import read_json
from trainer.storage.locations import Location

_MOST_OPEN_FILES = 128


class Checkpoint:
    """An open checkpoint that has passed `find_damage`."""

    def __init__(self, folder: Location) -> None:
        self.folder, manifest = folder, read_json(folder / MANIFEST)
        self.processes: int = manifest["processes"]
        self.state: dict[str, Any] = upgrade_state(read_json(folder / STATE))
        self._files: dict[int, TensorFile] = {}
        self._index = manifest.get("tensors") or index_of(map(self._layout, range(self.processes)))
        self.shapes: dict[str, tuple[int, ...]] = {name: tuple(entry["shape"]) for name, entry in self._index.items()}

    def _file(self, rank: int) -> TensorFile:
        if rank not in self._files:
            self._files[rank] = TensorFile(self.folder / rank_files(rank)[0], len(self._files) < _MOST_OPEN_FILES)
        return self._files[rank]

    def hold_open(self) -> None:
        """So that a run which goes on may prune it."""
        for rank in range(min(self.processes, _MOST_OPEN_FILES)) if isinstance(self.folder, Path) else ():
            self._file(rank)

    def _layout(self, rank: int) -> Layout:
        pieces, layout = json.loads(self._file(rank).metadata["pieces"]), Layout()
        for name, part in self._file(rank).tensors().items():
            piece = pieces.get(name, {"shape": part.shape, "start": 0})
            layout[name] = CODES[part.dtype], list(piece["shape"]), piece["start"], math.prod(part.shape)
        return layout

    def names(self, prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in self.shapes if name.startswith(prefix)]

    def dtype(self, name: str) -> torch.dtype:
        return DTYPES[self._index[name]["dtype"]]

    def stored(self, name: str) -> Stored:
        return Stored(self.shapes[name], self.dtype(name), partial(self._read, name))

    def tensor(self, name: str) -> Tensor:
        return self.stored(name).tensor()

    def _read(self, name: str, start: int, stop: int) -> Iterator[Tensor]:
        parts = list(parts_within(self._index[name]["runs"], start, stop)) if stop > start else []
        if sum(part.stop - part.start for part in parts) != stop - start:
            raise InputError(
                f"{self.folder} holds only a part of {name}. Move that checkpoint away to use an older one"
            )
        try:
            for part in parts:
                yield from self._file(part.rank).tensor(name).read(part.start, part.stop)
        except FileNotFoundError as error:
            raise InputError(
                f"{self.folder} was deleted while it was read, as by its run's pruning. Try again"
            ) from error

    def read_into(self, name: str, piece: Piece) -> None:
        """Copy into the piece, which keeps its device, dtype and strides."""
        if self.shapes[name] != piece.shape:
            raise InputError(
                f"{name} has the shape {list(self.shapes[name])} in {self.folder} and {list(piece.shape)} now. "
                "Restore the model's settings, or give another --out"
            )
        piece.fill_from(self.stored(name))

    def decode(self, value: Any, on_host: bool = False) -> Any:
        return tree.decode(value, self.tensor, on_host)

    def rank_state(self, rank: int) -> dict[str, Any] | None:
        if rank >= self.processes:
            return None
        return dict(self.decode(read_json(self.folder / rank_files(rank)[1])))
