"""Reads any part of any tensor, whichever way the checkpoint's writers had divided it."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from trainer.backends.piece import Piece
from trainer.checkpoint import tree
from trainer.checkpoint.disk import read_json
from trainer.checkpoint.manifest import MANIFEST, STATE, rank_files
from trainer.errors import InputError


class _Stored(NamedTuple):
    file: Any
    start: int
    length: int


class Checkpoint:
    """An open checkpoint that has passed `find_damage`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: int = read_json(folder / MANIFEST)["processes"]
        self.state: dict[str, Any] = read_json(folder / STATE)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._stored: dict[str, list[_Stored]] = defaultdict(list)
        for rank in range(self.processes):
            file = safe_open(folder / rank_files(rank)[0], "pt")
            pieces = json.loads(file.metadata()["pieces"])
            for name in file.keys():  # noqa: SIM118
                shape = file.get_slice(name).get_shape()
                piece = pieces.get(name, {"shape": shape, "start": 0})
                self.shapes[name] = tuple(piece["shape"])
                self._stored[name].append(_Stored(file, piece["start"], math.prod(shape)))

    def names(self, prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in self.shapes if name.startswith(prefix)]

    def dtype(self, name: str) -> torch.dtype:
        return self._stored[name][0].file.get_tensor(name).dtype

    def tensor(self, name: str) -> Tensor:
        whole = torch.empty(self.shapes[name], dtype=self.dtype(name))
        self.read_into(name, Piece.of(whole))
        return whole

    def read_into(self, name: str, piece: Piece) -> None:
        """Copy into the piece, which keeps its device, dtype and strides."""
        if self.shapes[name] != piece.shape:
            raise InputError(
                f"{name} has the shape {list(self.shapes[name])} in {self.folder} and {list(piece.shape)} now. "
                "Restore the model's settings, or give another --out"
            )
        target = piece.data if piece.data.is_contiguous() else torch.empty(piece.data.shape, dtype=piece.data.dtype)
        begin, filled = piece.start or 0, 0
        for file, start, length in self._stored[name]:
            low, high = max(begin, start), min(begin + target.numel(), start + length)
            if high > low:
                target.view(-1)[low - begin : high - begin] = file.get_tensor(name).view(-1)[low - start : high - start]
                filled += high - low
        if filled != target.numel():
            raise InputError(
                f"{self.folder} holds only a part of {name}. Move that checkpoint away to use an older one"
            )
        if target is not piece.data:
            piece.data.copy_(target)

    def decode(self, value: Any, on_host: bool = False) -> Any:
        return tree.decode(value, self.tensor, on_host)

    def rank_state(self, rank: int) -> dict[str, Any] | None:
        if rank >= self.processes:
            return None
        return dict(self.decode(read_json(self.folder / rank_files(rank)[1])))
