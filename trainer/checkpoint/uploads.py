"""Checkpoints on an object store. Each process uploads its own files, and the manifest, written last, makes it exist.

The files wait on the local disk, so a slow store holds up no step. A checkpoint that would have been pruned by
now is not uploaded, so they take no more room than those of a local run.
"""

import itertools
import json
import math
import queue
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trainer.checkpoint.manifest import MANIFEST
from trainer.checkpoint.store import PendingCheckpoint, Store
from trainer.errors import TrainerError
from trainer.messages import say, warn
from trainer.parallel.ranks import Ranks
from trainer.process import progress
from trainer.storage.lease import Lease
from trainer.storage.locations import RemotePath


@dataclass
class _Upload:
    pending: PendingCheckpoint
    manifest: dict[str, Any]
    is_settled: bool = False
    """The main process has decided whether it is uploaded."""
    is_dropped: bool = False


class Uploads(Store):
    def __init__(
        self, root: RemotePath, drafts: Path, lease: Lease, send_logs: Callable[[], None], ranks: Ranks
    ) -> None:
        """`drafts` is a folder and `ranks` a channel, both for this object alone."""
        self.root, self.drafts, self._lease, self._send_logs, self._ranks = root, drafts, lease, send_logs, ranks
        self._waiting: list[_Upload] = []
        self._changed = threading.Condition()
        self._turns: queue.SimpleQueue[_Upload | None] = queue.SimpleQueue()
        self._error: BaseException | None = None
        self._has_dropped = False
        self._newest: str | None = None
        """The last checkpoint that was published, until it has arrived."""
        shutil.rmtree(drafts, ignore_errors=True)
        if not ranks.is_main:  # this machine may have a disk of its own
            drafts.parent.mkdir(parents=True, exist_ok=True)
        threading.Thread(target=self._take_turns, name="upload", daemon=True).start()

    def new_draft(self, name: str) -> Path:
        for folder in (self.drafts, self.drafts / name):
            folder.mkdir(exist_ok=True)
        return self.drafts / name

    def publish(self, pending: PendingCheckpoint, manifest: dict[str, Any], ranks: Ranks) -> None:
        for name in ranks.on_main(lambda: self._drop_outdated_by(pending)):
            self.discard(name)
        with self._changed:
            self._waiting.append(upload := _Upload(pending, manifest))
            self._newest = pending.name
        self._turns.put(upload)

    def _drop_outdated_by(self, newest: PendingCheckpoint) -> list[str]:
        with self._changed:
            unsettled = [upload for upload in reversed(self._waiting) if not upload.is_settled]
            interim = [upload for upload in unsettled if upload.pending.is_interim]
            ordinary = [upload for upload in unsettled if not upload.pending.is_interim]
            outdated = ordinary[newest.keep - (not newest.is_interim) :]
            dropped = [upload for upload in interim + outdated if upload.pending.name != newest.best]
            for upload in dropped:
                upload.is_settled = upload.is_dropped = True
                upload.manifest = {}
        if not self._has_dropped and any(not upload.pending.is_interim for upload in dropped):
            self._has_dropped = True
            warn(
                "the store takes checkpoints more slowly than they come, so those that --keep would prune are left out"
            )
        return [upload.pending.name for upload in dropped]

    def discard(self, name: str) -> None:
        shutil.rmtree(self.drafts / name, ignore_errors=True)

    def _take_turns(self) -> None:
        """Every process has a turn for each checkpoint, also for a dropped one, so their exchanges stay in step."""
        while (upload := self._turns.get()) is not None:
            try:
                if self._error is None and self._ranks.on_main(partial(self._begin, upload)):
                    self._ranks.each(partial(self._send_files, upload.pending.name))
                    self._ranks.on_main(partial(self._complete, upload))
            except OSError as error:
                self._error = TrainerError(f"cannot upload to {self.root}: {error}. Give the same command again")
            except BaseException as error:
                self._error = error
            with self._changed:
                del self._waiting[0]
                self._changed.notify_all()

    def _begin(self, upload: _Upload) -> bool:
        with self._changed:
            upload.is_settled = True
        return not upload.is_dropped

    def _send_files(self, name: str) -> None:
        for path in (self.drafts / name).iterdir():
            (self.root / name / path.name).upload(path)
        self.discard(name)

    def _complete(self, upload: _Upload) -> None:
        self._send_logs()  # first, so that a checkpoint always has its curve
        (self.root / upload.pending.name / MANIFEST).write_bytes(json.dumps(upload.manifest).encode())
        with self._changed:
            if upload is self._waiting[-1]:
                self._newest = None
        upload.pending.confirm()

    def wait(self, timeout: float | None = None) -> None:
        with self._changed, progress.waiting_for("a checkpoint to be uploaded"):
            for waited in itertools.count(1) if timeout is None else range(1, math.ceil(timeout) + 1):
                if self._changed.wait_for(lambda: not self._waiting, 1):
                    break
                if waited == 5:
                    say(f"waiting for {self._waiting[-1].pending.name} to reach {self.root}")
                if time.monotonic() - self.root.connection.answered_at < 2:  # as to the lease, beside a slow upload
                    progress.may_be_made()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        self._lease.raise_if_lost()
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        self._turns.put(None)
        if self._newest is not None:
            warn(f"{self._newest} has not reached the store, so the run will go on from an earlier checkpoint")
        shutil.rmtree(self.drafts, ignore_errors=True)
