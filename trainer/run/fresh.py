"""--fresh: the run that is in the way is moved aside, whole."""

import errno
import json
from pathlib import Path
from typing import Any

from trainer.checkpoint.manifest import MANIFEST
from trainer.config import Config
from trainer.errors import InputError
from trainer.messages import say
from trainer.run.folder import RunFolder
from trainer.run.mirror import Mirror
from trainer.storage import disk
from trainer.storage.lease import LEASES
from trainer.storage.locations import Location, location


def begin_afresh(folder: RunFolder, mirror: Mirror | None, config: Config, is_restart: bool) -> None:
    """Both are claimed. An automatic restart has the same command, and goes on with the run that it began."""
    local, stored = RunFolder(folder.path).record(), mirror.stored.record() if mirror else None
    if is_restart and (stored or local or {}).get("settings", {}).get("fresh"):
        return
    if config.init_from is not None and _lies_in(location(config.init_from), folder, mirror):
        raise InputError(f"--fresh would move --init-from {config.init_from} away. Give another --out in its place")
    if mirror and stored:
        url = _move_the_stored_run(mirror, stored)
        if local and local.get("id") == stored.get("id"):
            folder.update_record(store=url)
    if local:
        _move_the_folder(folder)


def _lies_in(source: Location, folder: RunFolder, mirror: Mirror | None) -> bool:
    roots = [folder.path.resolve(), *([mirror.root] if mirror else [])]
    return any(Path(str(source.resolve())).is_relative_to(str(root)) for root in roots)


def _move_the_folder(folder: RunFolder) -> None:
    path = folder.path.resolve()
    try:
        if Path.cwd().is_relative_to(path):
            raise OSError(errno.EBUSY, "the program runs in it")
        path.rename(aside := disk.unused_name(path, ".old"))
    except OSError as error:
        raise InputError(f"--fresh cannot move {path} aside: {error.strerror}. Give another --out") from error
    folder.release()
    path.mkdir()
    say(f"the earlier run is now in {aside}")


def _move_the_stored_run(mirror: Mirror, record: dict[str, Any]) -> str:
    """A store cannot rename. Nothing is deleted until all is copied."""
    root = mirror.root
    if "/" not in root.key.strip("/"):
        raise InputError(f"--fresh cannot move all of {root} aside. Give a new prefix as --checkpoints")
    aside, names = disk.unused_name(root, ".old"), [name for name, _ in root.files() if not name.startswith(LEASES)]
    for name in sorted(names, key=lambda name: name.endswith(MANIFEST)):
        (root / name).copy_to(aside / name)
    (aside / "config.json").write_bytes(json.dumps(record | {"store": aside.url}, indent=1).encode())
    for name in sorted(root.entries().keys() - {LEASES}, key=lambda name: name == "config.json"):
        (root / name).remove_tree() if (root / name).is_dir() else (root / name).unlink()
    say(f"the earlier run is now in {aside}")
    return aside.url
