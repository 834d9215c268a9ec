"""The state after a step, and which process writes what of it."""

import heapq
import json
import math
from dataclasses import dataclass, field
from typing import Any

import xxhash
from torch import Tensor

from trainer.checkpoint.index import Layout
from trainer.checkpoint.manifest import FORMAT, STATE, rank_files
from trainer.checkpoint.tensor_file import CODES
from trainer.parallel.piece import Piece


@dataclass
class Snapshot:
    """One process's view of the state after a step. The pieces are live; the rest is JSON."""

    step: int
    pieces: dict[str, Piece]
    state: dict[str, Any]
    rank_state: dict[str, Any]
    must_be_finite: set[str]
    notes: dict[str, Any] = field(default_factory=dict)
    """Further entries of state.json, on which no exported model depends."""


@dataclass
class Share:
    """What one process writes of a snapshot."""

    step: int
    tensors: dict[str, Tensor]
    layout: Layout
    texts: dict[str, str]
    state_without_notes: str
    must_be_finite: set[str]

    @staticmethod
    def of(snapshot: Snapshot, rank: int, processes: int) -> "Share":
        pieces = _own_pieces(snapshot.pieces, rank, processes)
        layout = {
            name: (CODES[piece.data.dtype], list(piece.shape), piece.start or 0, piece.data.numel())
            for name, piece in pieces.items()
        }
        texts = {rank_files(rank)[1]: json.dumps(snapshot.rank_state)}
        if rank == 0:
            texts[STATE] = json.dumps(
                {"format": FORMAT, "step": snapshot.step} | snapshot.notes | snapshot.state, indent=1
            )
        tensors = {name: piece.data for name, piece in pieces.items()}
        return Share(
            snapshot.step,
            tensors,
            layout,
            texts,
            json.dumps(snapshot.state if rank == 0 else None),
            snapshot.must_be_finite,
        )

    def metadata(self) -> dict[str, str]:
        """Where each partial tensor belongs."""
        cut = (name for name, tensor in self.tensors.items() if list(tensor.shape) != self.layout[name][1])
        return {"pieces": json.dumps({n: {"shape": self.layout[n][1], "start": self.layout[n][2]} for n in cut})}

    def new_digest(self) -> Any:
        """It lacks the tensors' bytes."""
        return xxhash.xxh3_128(json.dumps([self.state_without_notes, self.layout]).encode())


def _own_pieces(pieces: dict[str, Piece], rank: int, processes: int) -> dict[str, Piece]:
    """Of the processes that hold the same piece, the one with the least to write so far takes it."""
    loads: dict[tuple[bool, int], list[tuple[int, int]]] = {}
    own = {}
    for name, piece in pieces.items():
        is_whole = piece.start is None
        me, holders = (rank, processes) if is_whole else (piece.mesh.replica, piece.mesh.replicas)
        if (is_whole, holders) not in loads:
            loads[is_whole, holders] = [(0, holder) for holder in range(holders)]
        load, taker = loads[is_whole, holders][0]
        heapq.heapreplace(loads[is_whole, holders], (load + math.prod(piece.shape), taker))
        if taker == me and (piece.data.numel() or not math.prod(piece.shape)):
            own[name] = piece
    return own
