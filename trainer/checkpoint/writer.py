"""Writes a checkpoint: each process its own file, which the store then publishes."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.checkpoint.index import Index, Layout, index_of
from trainer.checkpoint.manifest import describe_file, make_manifest, rank_files
from trainer.checkpoint.share import Share, Snapshot
from trainer.checkpoint.staging import Staging
from trainer.checkpoint.store import PendingCheckpoint, Store
from trainer.checkpoint.tensor_file import in_file_order, write_tensors
from trainer.errors import TrainerError
from trainer.lazy.stored import bytes_of
from trainer.parallel.ranks import Ranks
from trainer.process.progress import A_CHECKPOINT, waiting_for
from trainer.storage import disk


class Writer:
    def __init__(self, store: Store, ranks: Ranks) -> None:
        """`ranks` is a channel for this writer alone."""
        self.store, self._ranks = store, ranks
        self._staging = Staging()
        self._last_digest = b""
        self._indexed: tuple[Layout, Index] = ({}, {})
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._abandoned = False

    def start(self, snapshot: Snapshot, pending: PendingCheckpoint) -> None:
        """Copy the state and return."""
        self._finish_writing()
        share = self._share(snapshot)
        self._staging.copy(share.tensors)
        share.tensors = self._staging.tensors
        self._in_background(partial(self._write, share, pending))

    def write(self, snapshot: Snapshot, pending: PendingCheckpoint) -> None:
        """Return when the checkpoint exists. It is written from the live state, which takes no second copy."""
        self._finish_writing()
        with waiting_for(A_CHECKPOINT):
            self._write(self._share(snapshot), pending)
            self.store.wait()

    def holds(self, snapshot: Snapshot) -> bool:
        """Whether this process's share of the snapshot is, but for its notes, what it wrote last."""
        self._finish_writing()
        if not self._last_digest:
            return False
        digest = (share := self._share(snapshot)).new_digest()
        for stored in in_file_order(share.tensors).values():
            for chunk in stored.chunks():
                digest.update(bytes_of(chunk))
        return bool(digest.digest() == self._last_digest)

    def raise_if_failed(self) -> None:
        if (error := self._error) is not None:
            self._error = None
            raise error
        self.store.raise_if_failed()

    def wait(self, timeout: float | None = None) -> None:
        self._finish_writing(timeout)
        with waiting_for(A_CHECKPOINT):
            self.store.wait(timeout)

    def _finish_writing(self, timeout: float | None = None) -> None:
        if self._thread is not None:
            with waiting_for(A_CHECKPOINT):
                self._thread.join(timeout)
        self.raise_if_failed()

    def abandon(self) -> None:
        """A write that is still under way will not be published."""
        self._abandoned = True

    def reserve(self, snapshot: Snapshot) -> None:
        """Get the buffers ready in the background: touching new memory takes many times as long as the copy."""
        state = {name: tensor for name, tensor in self._share(snapshot).tensors.items() if tensor.is_cpu}

        def touch() -> None:
            self._staging.make_room(state)
            for buffer in self._staging.tensors.values():
                if buffer.numel():
                    buffer.view(-1).view(torch.uint8).numpy().fill(0)

        self._in_background(touch)

    def _in_background(self, work: Callable[[], None]) -> None:
        def noting_failure() -> None:
            try:
                work()
            except BaseException as error:
                self._error = error

        self._finish_writing()
        self._thread = threading.Thread(target=noting_failure, name="checkpoint", daemon=True)
        self._thread.start()

    def _share(self, snapshot: Snapshot) -> Share:
        return Share.of(snapshot, self._ranks.rank, self._ranks.size)

    def _write(self, share: Share, pending: PendingCheckpoint) -> None:
        ranks = self._ranks
        try:
            written = ranks.each(partial(self._write_files, share, pending.name))
            files = {name: entry for own in written for name, entry in own.items()}
            manifest = make_manifest(share.step, ranks.size, files, self._index(share.layout))
            if ranks.everywhere(not self._abandoned):
                with self._explained(share.step):
                    self.store.publish(pending, manifest, ranks)
        except BaseException:
            if ranks.is_main:
                self.store.discard(pending.name)
            raise

    def _write_files(self, share: Share, name: str) -> dict[str, Any]:
        digest, file = share.new_digest(), rank_files(self._ranks.rank)[0]

        def look(key: str, chunk: Tensor) -> None:
            digest.update(bytes_of(chunk))
            if key in share.must_be_finite and not _is_finite(chunk):
                raise TrainerError(
                    f"{key} is not finite after step {share.step}, so that step is not saved. Earlier checkpoints are "
                    "untouched; resume with a lower --lr and --allow-change"
                )

        with self._explained(share.step):
            draft = self.store.new_draft(name)
            described = {file: write_tensors(share.tensors, draft / file, share.metadata(), look)}
            for own, text in share.texts.items():
                disk.write_text(draft / own, text)
                described[own] = describe_file(draft / own)
        self._last_digest = digest.digest()
        return described

    def _index(self, layout: Layout) -> Index:
        """On the main process, which hears of the others' tensors again only when they change. One file needs none."""
        if self._ranks.size > 1 and not self._ranks.everywhere(layout == self._indexed[0]):
            self._indexed = layout, index_of(map(json.loads, self._ranks.to_main(json.dumps(layout).encode())))
        return self._indexed[1]

    @contextmanager
    def _explained(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainerError(
                f"cannot write the checkpoint of step {step} in {self.store.drafts}: {error.strerror or error}. "
                "Earlier checkpoints are untouched; make room or mend the disk, then give the same command again"
            ) from error


def _is_finite(tensor: Tensor) -> bool:
    if tensor.is_complex():
        return _is_finite(torch.view_as_real(tensor))
    if not tensor.is_floating_point():
        return True
    # NumPy stays on this thread, where torch would start a second pool beside the training's.
    array = tensor.numpy() if tensor.dtype in (torch.float32, torch.float64) else tensor.float().numpy()
    return bool(np.isfinite(array).all())
