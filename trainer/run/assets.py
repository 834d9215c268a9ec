"""A run's assets are written once. config.json has their checksums, and what is damaged is made again."""

import shutil
from collections.abc import Callable
from pathlib import Path

from trainer.checkpoint.inventory import inventory_of
from trainer.errors import InputError
from trainer.messages import warn
from trainer.run.folder import RunFolder
from trainer.storage import disk

Write = Callable[[Path], None] | None


def write_assets(folder: RunFolder, write: Write) -> None:
    """After the record, without which a folder with assets would not count as a run."""
    if write is None:
        return
    is_new = not (folder.assets.exists() and folder.has_progress())
    if is_new:
        with disk.new_folder(folder.assets) as scratch:
            write(scratch)
    if is_new or "assets" not in (folder.record() or {}):
        folder.update_record(assets=inventory_of(folder.assets))


def mend_assets(folder: RunFolder, write: Write) -> bool:
    """Returns whether it had to. If the run trains with them, they must come out as they were."""
    if write is None or (flaw := next(folder.assets_flaws(), None)) is None:
        return False
    if (damage := folder.assets_damage()) is None:
        warn(f"in {folder.assets}, {flaw.text}. If that is not your own change, delete the file to have it made again")
        return False
    record = folder.record() or {}
    with disk.new_folder(folder.assets) as scratch:
        write(scratch)
        if (inventory := inventory_of(scratch)) != record["assets"] and record["trains_with_assets"]:
            raise InputError(
                f"{folder.assets} is damaged ({damage}), and this command does not give the same files again. Nothing "
                "was changed. Give the command that began the run, put back a copy, or start anew with another --out"
            )
        for path in folder.assets.rglob("*"):  # what someone has put beside them stays
            if path.is_file() and not (scratch / (name := path.relative_to(folder.assets))).exists():
                shutil.copyfile(path, disk.path_within(scratch, name))
    folder.update_record(assets=inventory)
    warn(f"{folder.assets} was damaged ({damage}), and is written anew")
    return True
