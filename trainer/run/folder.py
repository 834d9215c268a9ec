"""The run folder: whose it is, who is using it, and what it holds. It does not import torch."""

import errno
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec

from trainer.checkpoint.inventory import Flaw, differences, model_flaws, read_summary
from trainer.checkpoint.manifest import (
    MANIFEST,
    RECIPE,
    clear_half_uploads,
    list_checkpoints,
    refuse_newer,
    remove_checkpoint,
)
from trainer.config import Config
from trainer.errors import InputError, TrainerError, listing
from trainer.formats.records import unfinished_checkpoints, upgrade_record
from trainer.messages import warn
from trainer.report.metrics import read_metrics
from trainer.storage import disk
from trainer.storage.lease import LEASES, Lease
from trainer.storage.locations import Location, RemotePath, local_copy, location, remote
from trainer.storage.shared_disk import Lock
from trainer.task import Earlier

_HARMLESS = {
    ".lock",
    ".lock.lease",
    "STOP",
    ".DS_Store",
    "Thumbs.db",
    "desktop.ini",
    "lost+found",
    ".ipynb_checkpoints",
}
_OWN_LOOPS_RECORD = "checkpoints.json"
_MISSING = "is missing"
# Long enough for the ranks of a launcher that was just killed to save and go.
LOCK_PATIENCE_SECONDS = 5


class RunFolder:
    """On a disk, or on a store, where it can only be read and cleared up."""

    def __init__(self, path: Location | str, stored_at: Location | None = None, of_own_loop: bool = False) -> None:
        """`stored_at` is the run's --checkpoints."""
        root: Any = location(path)
        self.path = root
        self.of_own_loop = of_own_loop or (isinstance(root, Path) and os.path.exists(root / _OWN_LOOPS_RECORD))
        """Of `trainer.Checkpoints`. The script keeps its own files here too, such as a config.json or a model/."""
        self.config = root / (_OWN_LOOPS_RECORD if self.of_own_loop else "config.json")
        self._spare_config = root / f".{self.config.name}"
        self.checkpoints: Any = (stored_at or root) / "checkpoints"
        self.assets = root / (".assets" if self.of_own_loop else "assets")
        self.model = root / (".model" if self.of_own_loop else "model")
        self.stop_file = root / "STOP"
        self.saved_mark = root / ".saved"
        """Exists once any checkpoint has, so that a run whose checkpoints were lost is not taken for a new one."""
        self.stopped_mark = root / ".stopped"
        """If it is empty, it tells a launcher's automatic restart that the stop was the user's wish."""
        self._descriptor: int | None = None

    @cached_property
    def lock(self) -> Lock:
        return Lock(self.path / ".lock")

    def is_in_use(self) -> bool:
        if isinstance(self.path, RemotePath):
            return Lease(self.path).is_held_elsewhere()
        return self._is_leased() or self.lock.is_held_elsewhere()

    def _is_leased(self) -> bool:
        """This folder may be another job's --checkpoints."""
        return (self.path / LEASES).exists() and Lease(remote(str(self.path))).is_held_elsewhere()

    def store_url(self) -> str | None:
        """Where the checkpoints are, if not in this folder. A copy of the whole store has its own."""
        url = (self.record() or {}).get("store")
        return url if url and isinstance(self.path, Path) and not list_checkpoints(self.path / "checkpoints") else None

    def where_it_counts(self) -> "RunFolder":
        """The store, if the run has one: another machine may have taken it further."""
        return RunFolder(url) if (url := self.store_url()) else self

    def record(self) -> dict[str, Any] | None:
        """config.json, if this folder holds a run; or its spare copy, if it is damaged or gone."""
        record, damage = _read_record(self.config)
        if damage and isinstance(self.path, Path):
            record = _read_record(self._spare_config)[0]
        if record is None and damage and (damage != _MISSING or self.saved_mark.exists()):
            kept = list(list_checkpoints(self.checkpoints).values())
            anew = f"start a new run with another --out{f' and --init-from {kept[-1]}' if kept else ''}"
            raise InputError(f"{self.config} {damage}. Nothing was changed. Put back a copy of it, or {anew}")
        return record

    def update_record(self, **entries: Any) -> None:
        self.replace_record((self.record() or {}) | entries)

    def replace_record(self, record: dict[str, Any]) -> None:
        for path in (self._spare_config, self.config):
            disk.write_json(path, record)

    def summary(self) -> dict[str, Any] | None:
        """What `model/` says of the run that it came from."""
        return read_summary(self.model)

    def model_damage(self) -> str | None:
        """All that the run's command would mend. It reads the whole model."""
        flaws = model_flaws(self.model, reads_the_weights=True) if self.model.exists() else ()
        return next((flaw.text for flaw in flaws if flaw.is_damage or flaw.text.endswith("is missing")), None)

    def assets_damage(self) -> str | None:
        """Any change counts if the run trains with them. Otherwise the user may have edited them."""
        is_strict = (self.record() or {}).get("trains_with_assets")
        return next((flaw.text for flaw in self.assets_flaws() if is_strict or flaw.is_damage), None)

    def assets_flaws(self) -> Iterator[Flaw]:
        return differences(self.assets, (self.record() or {}).get("assets", {}) if self.has_progress() else {})

    def is_finished(self, steps: int | None, patience: int | None) -> bool:
        summary = self.summary()
        if summary is None:
            return False
        return bool(
            summary.get("run_step") == steps or (patience and summary.get("stopped_after_patience") == patience)
        )

    def has_progress(self) -> bool:
        return self.saved_mark.exists() or self.model.exists() or bool(list_checkpoints(self.checkpoints))

    def earlier_assets(self, init_from: Path | str | None) -> Location | None:
        """A recipe's assets: this run's own on a resume, or else those of the weights that it starts from.

        Without sound ones of its own, it is built as at its first start, which makes them again.
        """
        own = _assets_of(self.path) if self.resumes_with_its_assets() else None
        return own or (None if init_from is None else _sound_assets_of(location(init_from)))

    def resumes_with_its_assets(self) -> bool:
        return self.has_progress() and self.assets_damage() is None

    def earlier(self, init_from: Path | str | None) -> Earlier | None:
        """With `earlier_assets` on this machine's disk."""
        assets = self.earlier_assets(init_from)
        return Earlier(local_copy(assets), self.resumes_with_its_assets()) if assets else None

    def claim(self) -> None:
        """Lock the folder, once it is known to be empty or a run's."""
        if self.lock.is_held:
            return
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file. Give a folder")
        if self.of_own_loop and _read_record(self.path / "config.json")[0]:
            raise InputError(f"{self.path} holds a run of a task or a recipe. Give another folder")
        if self.path.exists() and self.record() is None and not self.of_own_loop:
            names = [p.name for p in self.path.iterdir() if p.name not in _HARMLESS and disk.SCRATCH not in p.name]
            if names:
                raise InputError(
                    f"--out {self.path} holds files that are not a run of this trainer ({listing(sorted(names), 4)}). "
                    "Nothing was changed. Give an empty or new folder"
                )
        if self._is_leased():
            raise InputError(f"another job keeps its checkpoints in {self.path}. Stop it, or give another --out")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            is_ours = self.lock.acquire(LOCK_PATIENCE_SECONDS)
        except OSError as error:
            raise TrainerError(f"cannot write in {self.path}: {error.strerror}. Give a writable --out") from error
        if not is_ours:
            raise InputError(
                f"another job is running in {self.path}. Stop it with `touch {self.stop_file}`, or give another --out"
            )
        self._descriptor = None if os.name == "nt" else os.open(self.path, os.O_RDONLY)
        RunFolder(self.path).clear_up()
        if (damage := _read_record(self.config)[1]) and (record := self.record()):
            self.replace_record(record)
            warn(f"{self.config} {damage}, so it is written anew from its spare copy")

    def verify(self) -> None:
        """Raise if the folder is no longer this job's."""
        if self._descriptor is not None:
            try:
                is_in_place = os.path.samestat(os.fstat(self._descriptor), os.stat(self.path))
            except OSError as error:
                is_in_place = error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
            if not is_in_place:
                raise TrainerError(
                    f"the run folder {self.path} was moved or deleted during the run. Its checkpoints went with it: "
                    "give the same command with its new place as --out, or move it back first"
                )
        self.lock.verify()

    def release(self) -> None:
        self.lock.release()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def clear_up(self) -> None:
        """What a killed job left half done."""
        for checkpoint in unfinished_checkpoints(self.checkpoints):
            remove_checkpoint(checkpoint)
        for folder in (self.path, self.checkpoints):
            disk.sweep(folder)
        clear_half_uploads(self.checkpoints)

    def mark_stopped(self, for_good: bool) -> None:
        disk.write_text(self.stopped_mark, "" if for_good else "by the launcher")
        self.stop_file.unlink(missing_ok=True)

    def is_stopped_for_good(self) -> bool:
        return self.stopped_mark.exists() and not self.stopped_mark.read_bytes()

    def begun(self) -> dict[str, Any] | None:
        """The record of a run that has anything to lose."""
        return self.record() if self.has_progress() or read_metrics(self.path) else None

    def with_its_warmup(self, config: Config) -> Config:
        """The default warm-up is a share of the run, and must not move when the run is made longer."""
        if config.warmup is not None or (record := self.begun()) is None:
            return config
        return replace(config, warmup=min(record["settings"]["warmup"], config.steps or record["settings"]["warmup"]))


class _Settings(TypedDict):
    out: str
    steps: Annotated[float, msgspec.Meta(gt=0)] | None
    warmup: Any
    monitor: str
    patience: Any


class _Launch(TypedDict):
    device: str
    processes: int
    strategy: str
    precision: str
    command: str
    directory: str


_Change = TypedDict("_Change", {"step": int, "setting": str, "from": Any, "to": Any})


class _Record(TypedDict):
    """What the readers of config.json rely on, in every format."""

    format: int
    recipe: str | None
    settings: _Settings
    changes: list[_Change]
    data: dict[str, Any]
    launch: _Launch


def _read_record(path: Location) -> tuple[dict[str, Any] | None, str | None]:
    """The record, or what is wrong with the file. Another program's config.json gives neither."""
    try:
        record = disk.read_json(path)
    except (FileNotFoundError, NotADirectoryError):
        return None, _MISSING
    except ValueError as error:
        return None, f"is not valid JSON ({error})"
    if not isinstance(record, dict) or record.get("made_by") != "accelerate-trainer":
        return None, None
    refuse_newer(path.parent, record.get("format"))
    try:
        msgspec.convert(record, _Record)
    except msgspec.ValidationError as error:
        return None, f"is damaged ({error})"
    return upgrade_record(record), None


def _assets_of(path: Location) -> Location | None:
    """Of a run, a checkpoint in a run, or an exported model."""
    run = path.resolve().parent.parent if (path / MANIFEST).exists() else path
    return next((folder for folder in (run / "assets", run / "model", run) if (folder / RECIPE).exists()), None)


def _sound_assets_of(path: Location) -> Location | None:
    assets = _assets_of(path)
    if assets and assets.name == "assets" and _read_record(assets.parent / "config.json")[0]:
        require_sound_assets(RunFolder(assets.parent))
    return assets


def require_sound_assets(folder: RunFolder) -> None:
    if damage := folder.assets_damage():
        raise InputError(f"{folder.assets} is damaged: {damage}. Give that run's command again, which writes it anew")
