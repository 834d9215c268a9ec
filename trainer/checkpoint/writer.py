"""Writes a checkpoint: each process its own file, then one rename. All but the copy can run in the background."""

import json
import os
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from trainer.backends.piece import Piece
from trainer.backends.ranks import Ranks
from trainer.checkpoint import disk
from trainer.checkpoint.manifest import FORMAT, MANIFEST, STATE, describe_file, rank_files
from trainer.checkpoint.staging import Staging
from trainer.errors import TrainerError
from trainer.shared_disk import look_afresh


@dataclass
class Snapshot:
    """One process's view of the state after a step. The pieces are live; the rest is JSON."""

    step: int
    pieces: dict[str, Piece]
    state: dict[str, Any]
    rank_state: dict[str, Any]
    must_be_finite: set[str]

    def texts(self) -> tuple[str, str]:
        return json.dumps(self.state, indent=1), json.dumps(self.rank_state)


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    try:
        save_file(tensors, path, {"format": "pt"} | metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    # safetensors makes the file private to its owner. Give it the permissions of its folder, as for any file.
    os.chmod(path, path.parent.stat().st_mode & 0o666)
    disk.flush(path)


class Writer:
    def __init__(self, root: Path, ranks: Ranks) -> None:
        """`ranks` is a channel for this writer alone."""
        self._root, self._ranks = root, ranks
        self._staging = Staging()
        self._texts = ("", "")
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._abandoned = False

    def start(self, snapshot: Snapshot, folder: Path, published: Callable[[], None]) -> None:
        """Copy the state and return. The main process calls `published` once the checkpoint has its name."""
        self.wait()
        layout, self._texts = self._copy(snapshot.pieces), snapshot.texts()
        finite = snapshot.must_be_finite
        self._in_background(partial(self._write, snapshot.step, folder, layout, finite, published))

    def holds(self, snapshot: Snapshot) -> bool:
        """Whether this process's share of the snapshot is, bit for bit, what it wrote last."""
        self.wait()
        share = self._share(snapshot.pieces)
        if snapshot.texts() != self._texts or share.keys() != self._staging.tensors.keys():
            return False
        return all(
            torch.equal(_bytes(piece.data), _bytes(self._staging.tensors[name])) for name, piece in share.items()
        )

    def raise_if_failed(self) -> None:
        if (error := self._error) is not None:
            self._error = None
            raise error

    def wait(self, timeout: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(timeout)
        self.raise_if_failed()

    def abandon(self) -> None:
        """A write that is still under way will not be published."""
        self._abandoned = True

    def reserve(self, pieces: dict[str, Piece]) -> None:
        """Get the buffers ready in the background: touching new memory takes many times as long as the copy."""
        state = {name: piece.data for name, piece in self._share(pieces).items() if piece.data.is_cpu}

        def touch() -> None:
            self._staging.make_room(state)
            for buffer in self._staging.tensors.values():
                if buffer.numel():
                    buffer.view(-1).view(torch.uint8).numpy().fill(0)

        self._in_background(touch)

    def _in_background(self, work: Callable[[], None]) -> None:
        self.wait()
        self._thread = threading.Thread(target=work, name="checkpoint", daemon=True)
        self._thread.start()

    def _share(self, pieces: dict[str, Piece]) -> dict[str, Piece]:
        """What this process writes."""
        loads, share = [0] * self._ranks.size, {}
        for name, piece in pieces.items():
            if piece.start is None:  # everyone has it, so the least loaded process writes it
                writer = loads.index(min(loads))
                loads[writer] += piece.data.numel()
                if writer == self._ranks.rank:
                    share[name] = piece
            elif piece.data.numel() or piece.data.shape == piece.shape:
                share[name] = piece
        return share

    def _copy(self, pieces: dict[str, Piece]) -> dict[str, Any]:
        """Returns where each partial tensor belongs."""
        share = self._share(pieces)
        self._staging.copy({name: piece.data for name, piece in share.items()})
        parts = {name: piece for name, piece in share.items() if piece.data.shape != piece.shape}
        return {name: {"shape": piece.shape, "start": piece.start} for name, piece in parts.items()}

    def _write(
        self, step: int, folder: Path, layout: dict[str, Any], finite: set[str], published: Callable[[], None]
    ) -> None:
        scratch, texts = disk.scratch_for(folder), self._texts

        def write_share() -> dict[str, Any]:
            for name in sorted(finite & self._staging.tensors.keys()):
                if not _is_finite(self._staging.tensors[name]):
                    raise TrainerError(
                        f"{name} is not finite after step {step}, so that step is not saved. Earlier checkpoints are "
                        "untouched; resume with a lower --lr and --allow-change"
                    )
            look_afresh(scratch)  # the last folder of this name may have been renamed on another machine
            scratch.mkdir(parents=True, exist_ok=True)
            tensors, own = rank_files(self._ranks.rank)
            save_tensors(self._staging.tensors, scratch / tensors, {"pieces": json.dumps(layout)})
            files = {own: texts[1]} | ({STATE: texts[0]} if self._ranks.is_main else {})
            for name, text in files.items():
                disk.write_text(scratch / name, text)
            return {name: describe_file(scratch / name) for name in [tensors, *files]}

        def publish(files: dict[str, Any]) -> None:
            if self._abandoned:
                return
            manifest = {"format": FORMAT, "step": step, "processes": self._ranks.size, "files": files}
            disk.write_json(scratch / MANIFEST, manifest)
            if folder.exists():
                disk.remove_folder(folder)
            disk.publish(scratch, folder)
            published()

        def explained(work: Callable[[], Any]) -> Any:
            try:
                return work()
            except OSError as error:
                raise TrainerError(
                    f"cannot write the checkpoint of step {step} in {self._root}: {error.strerror or error}. Earlier "
                    "checkpoints are untouched; make room or mend the disk, then give the same command again"
                ) from error

        try:
            shares = self._ranks.each(lambda: explained(write_share))
            files = {name: entry for share in shares for name, entry in share.items()}
            self._ranks.on_main(lambda: explained(lambda: publish(files)))
        except BaseException as error:
            if self._ranks.is_main:
                shutil.rmtree(scratch, ignore_errors=True)
            self._error = error


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8)


def _is_finite(tensor: Tensor) -> bool:
    if tensor.is_complex():
        return _is_finite(torch.view_as_real(tensor))
    if not tensor.is_floating_point():
        return True
    # NumPy stays on this thread, where torch would start a second pool beside the training's.
    array = tensor.numpy() if tensor.dtype in (torch.float32, torch.float64) else tensor.float().numpy()
    return bool(np.isfinite(array).all())
