"""Where checkpoints go, which one to resume from, and which to keep."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.checkpoint.manifest import MANIFEST, clear_half_uploads, find_damage, list_checkpoints, remove_checkpoint
from trainer.errors import InputError
from trainer.messages import warn
from trainer.parallel.ranks import Ranks
from trainer.storage import disk
from trainer.storage.locations import Location
from trainer.storage.shared_disk import look_afresh

DAMAGED = "damaged-"


@dataclass
class PendingCheckpoint:
    name: str
    confirm: Callable[[], None] = lambda: None
    """The main process calls it once the checkpoint exists."""
    best: str | None = None
    keep: int = 1
    """The name of the best checkpoint so far, and how many of the newest stay beside it."""
    is_interim: bool = False


class Store:
    """On a disk that all processes share. They fill one draft, which is then renamed."""

    def __init__(self, root: Any) -> None:
        self.root = self.drafts = root

    def new_draft(self, name: str) -> Path:
        """The local folder into which this process writes its files."""
        draft: Path = disk.scratch_for(self.root / name)
        look_afresh(draft)  # the last folder of this name may have been renamed on another machine
        for folder in (self.root, draft):  # never the run's own folder, which someone may have moved
            folder.mkdir(exist_ok=True)
        return draft

    def publish(self, pending: PendingCheckpoint, manifest: dict[str, Any], ranks: Ranks) -> None:
        """Every process calls this once all drafts are complete. Only the main one has the whole manifest."""
        ranks.on_main(lambda: self._rename(pending, manifest))

    def _rename(self, pending: PendingCheckpoint, manifest: dict[str, Any]) -> None:
        folder = self.root / pending.name
        disk.write_json(disk.scratch_for(folder) / MANIFEST, manifest)
        if folder.exists():
            remove_checkpoint(folder)
        disk.publish(disk.scratch_for(folder), folder)
        pending.confirm()

    def discard(self, name: str) -> None:
        shutil.rmtree(disk.scratch_for(self.root / name), ignore_errors=True)

    def wait(self, timeout: float | None = None) -> None:
        """Until all that was published exists."""

    def raise_if_failed(self) -> None:
        """For what has failed after `publish` returned."""


def newest_sound(root: Location, ranks: Ranks) -> Location | None:
    """Damaged ones that are newer are set aside. If none is sound, nothing is touched."""
    damaged: dict[Location, str] = {}
    for name in reversed(ranks.on_main(lambda: [path.name for path in list_checkpoints(root).values()])):
        if (damage := shared_damage(root / name, ranks)) is None:
            ranks.on_main(lambda: _set_aside(damaged))
            return root / name
        damaged[root / name] = damage
    if damaged:
        causes = "; ".join(f"in {folder.name}, {damage}" for folder, damage in damaged.items())
        raise InputError(
            f"no checkpoint in {root} is sound: {causes}. Nothing was changed. Put back a good copy, "
            "or start anew with another --out"
        )
    return None


def shared_damage(folder: Location, ranks: Ranks) -> str | None:
    if isinstance(folder, Path):
        look_afresh(folder)
    return next(filter(None, ranks.each(lambda: find_damage(folder, ranks.rank, ranks.size))), None)


def prune(root: Location, keep: int, best: int | None, interim: int | None = None) -> int:
    """Call it when the newest checkpoint is known to be sound, and no other is being uploaded.

    That of the step `interim` stays and does not count. Returns how many more can come before one has to go.
    Until then a run that keeps many need not list them all.
    """
    checkpoints = list_checkpoints(root)
    for step in [step for step in checkpoints if step != interim][:-keep]:
        if step != best:
            remove_checkpoint(checkpoints[step])
    clear_half_uploads(root)
    return max(keep - len(checkpoints), 0)


def _set_aside(damaged: dict[Location, str]) -> None:
    for folder, damage in damaged.items():
        aside = disk.unused_name(folder.with_name(DAMAGED + folder.name)).name
        if isinstance(folder, Path):
            folder.rename(folder.with_name(aside))
        else:
            for file in folder.iterdir():
                file.copy_to(folder.with_name(aside) / file.name)
            remove_checkpoint(folder)
        warn(f"{folder} is damaged: {damage}. It is kept as {aside}, and an older checkpoint is used")
