"""--checkpoints URL: the store has the layout of a run folder, and it is what counts.

The main process works in the local folder as in any run. It fills that from the store at the start, and sends what has
changed with each checkpoint. The checkpoints themselves go to the store alone. This module does not import torch.
"""

import shutil
import uuid
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from trainer.checkpoint.inventory import SUMMARY, set_aside_if_touched
from trainer.checkpoint.manifest import MANIFEST, find_damage, list_checkpoints, remove_checkpoint
from trainer.errors import InputError, listing
from trainer.messages import say
from trainer.report.metrics import METRICS
from trainer.run.folder import LOCK_PATIENCE_SECONDS, RunFolder
from trainer.storage import disk
from trainer.storage.lease import LEASES, Lease
from trainer.storage.locations import RemotePath, location, remote

_EVENTS = "tensorboard"
_FILES = ("config.json", METRICS, "trackers.json")


class Mirror:
    def __init__(self, url: str, out: Path) -> None:
        root = found if isinstance(found := location(url), RemotePath) else remote(f"file://{found.absolute()}")
        if (mounted := root.on_this_machine()) and mounted.resolve().is_relative_to(out.resolve()):
            raise InputError(f"--checkpoints {url} lies in --out, which has the checkpoints anyway. Drop the flag")
        self.lease = Lease(root)
        self.root = replace(root, before_writing=self.lease.verify)
        self.stored, self._local = RunFolder(self.root), RunFolder(out)
        self._sent: dict[str, int] = {}

    def claim(self) -> None:
        """Take the lease, once the store is known to be empty or a run's."""
        names = self.root.entries()
        if names and LEASES not in names and self.stored.record() is None:
            raise InputError(
                f"--checkpoints {self.root} holds files that are not a run of this trainer "
                f"({listing(sorted(names), 4)}). Nothing was changed. Give a new prefix"
            )
        is_locked = (mounted := self.root.on_this_machine()) and RunFolder(mounted).lock.is_held_elsewhere()
        try:
            self.root.require_its_bucket()
            is_ours = not is_locked and self.lease.acquire(LOCK_PATIENCE_SECONDS)
        except FileNotFoundError as error:
            raise InputError(f"cannot write to {self.root}: {error}. Create the bucket, or check its name") from error
        if not is_ours:
            raise InputError(f"another job is running on {self.root}. Stop it, or give another --checkpoints")
        self.stored.clear_up()

    def join(self, lease_number: int | None, rank: int) -> None:
        """On every process. It must reach the same store, and may write there."""
        self.lease.number = lease_number
        if rank and not (self.root / LEASES).exists():
            raise InputError(f"rank {rank} sees another store at {self.root}. Give all machines the same endpoint")
        (probe := disk.scratch_for(self.root / str(rank), "probe")).touch()
        probe.unlink()

    def fetch(self, locked: RunFolder) -> None:
        """Make the local folder, which `locked` claims, that of the stored run. One that is only local moves."""
        local, theirs = self._local, self.stored.record()
        if theirs is None:
            if local.has_progress():
                self._move_to_the_store()
            elif list_checkpoints(self.stored.checkpoints):
                raise InputError(f"{self.root} has checkpoints and no config.json. Put that back, or give a new prefix")
            return
        locked.claim()
        self._refuse_another_run(theirs)
        for name in (*_FILES, local.saved_mark.name, local.stopped_mark.name):
            if (self.root / name).exists():
                (self.root / name).download(disk.scratch_for(local.path / name))
                disk.publish(disk.scratch_for(local.path / name), local.path / name)
            else:
                (local.path / name).unlink(missing_ok=True)
        for name in (local.assets.name, _EVENTS):
            self._fetch_folder(name, (self.root / name).exists())
        if local.summary() != (summary := self.stored.summary()):
            self._fetch_folder(local.model.name, summary is not None)
        self._sent = self._event_sizes()

    def _refuse_another_run(self, theirs: dict[str, object]) -> None:
        local = self._local
        if local.has_progress() and (local.record() or {}).get("id") != theirs.get("id"):
            own = f"--checkpoints {url}" if (url := local.store_url()) else "another --checkpoints"
            raise InputError(
                f"{local.path} and {self.root} hold different runs. Nothing was changed. Give an empty --out to go on "
                f"with the stored one, or {own} for the folder's"
            )
        here, there = (max(list_checkpoints(run.checkpoints), default=0) for run in (local, self.stored))
        if here > there:
            raise InputError(
                f"{local.path} is at step {here}, and {self.root} at step {there}. Nothing was changed. Give an empty "
                "--out to go on from the store, or a new --checkpoints to go on from the folder"
            )

    def _fetch_folder(self, name: str, is_there: bool) -> None:
        folder = self._local.path / name
        if is_there:
            with disk.new_folder(folder) as scratch:
                for inner, _ in (self.root / name).files():
                    (self.root / name / inner).download(disk.path_within(scratch, inner))
                self._save_the_users_files(folder, scratch)
        else:
            self._save_the_users_files(folder, None)

    def _save_the_users_files(self, folder: Path, successor: Path | None) -> None:
        """Without a successor, the run's own files go."""
        if folder == self._local.model:
            set_aside_if_touched(folder, successor)
            if successor is None and folder.exists():
                disk.remove_folder(folder)
            return
        for path in [path for path in folder.rglob("*") if path.is_file()]:
            if path.parent.name == _EVENTS and path.name.startswith("events."):
                path.unlink()
            elif successor and not (successor / path.relative_to(folder)).exists():
                shutil.copyfile(path, disk.path_within(successor, path.relative_to(folder)))

    def _move_to_the_store(self) -> None:
        local, record = self._local, self._local.record() or {}
        if not (kept := list_checkpoints(local.checkpoints)):
            raise InputError(
                f"the run in {local.path} had its checkpoints in {local.store_url() or local.checkpoints}, and "
                f"{self.root} is empty. Nothing was changed. Give the run's own URL, or another --out for a new run"
            )
        say(f"moving the run in {local.path} to {self.root}")
        local.update_record(id=record.get("id") or uuid.uuid4().hex)
        for folder in kept.values():
            _send_folder(Path(str(folder)), target := self.root / "checkpoints" / folder.name, last=MANIFEST)
            if (damage := find_damage(target)) and not find_damage(folder):
                raise InputError(f"{target} has not arrived whole: {damage}. Give the same command again")
        if local.model.exists():
            self.send_model()
        self.send_start()
        for folder in kept.values():
            remove_checkpoint(folder)

    def send_start(self) -> None:
        """config.json makes this a run, so only the marks follow it."""
        if self._local.assets.exists() and not (self.stored.has_progress() and self.stored.config.exists()):
            self.send_assets()
        self.send_logs()
        (self.root / "config.json").write_bytes(self._local.config.read_bytes())
        self.send_marks()

    def send_assets(self) -> None:
        _send_folder(self._local.assets, self.stored.assets)

    def send_logs(self) -> None:
        """Each file is read in one go, since the run goes on writing to it."""
        grown = {name: size for name, size in self._event_sizes().items() if size != self._sent.get(name)}
        for name in (*_FILES[1:], *grown):
            if (path := self._local.path / name).exists():
                (self.root / name).write_bytes(path.read_bytes())
        self._local.path.stat()  # if the folder has gone, no checkpoint must follow without its curve
        self._sent |= grown

    def _event_sizes(self) -> dict[str, int]:
        return {f"{_EVENTS}/{path.name}": path.stat().st_size for path in self._local.path.glob(f"{_EVENTS}/events.*")}

    def send_marks(self) -> None:
        for mark in (self._local.saved_mark, self._local.stopped_mark):
            if mark.exists():
                (self.root / mark.name).write_bytes(mark.read_bytes())
            else:
                (self.root / mark.name).unlink()

    def send_model(self) -> None:
        self.send_logs()
        outdated = (self.stored.summary() or {}).get("files", ())
        _send_folder(self._local.path / "model", self.root / "model", SUMMARY, outdated)


def _send_folder(source: Path, target: RemotePath, last: str | None = None, outdated: Container[str] = ()) -> None:
    """The file that makes the folder count is the first to go and the last to come."""
    if last:
        (target / last).unlink()
    for name in [name for name, _ in target.files() if name in outdated]:
        (target / name).unlink()
    names = [path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()]
    for name in sorted(names, key=lambda name: name == last):
        (target / name).upload(source / name)
