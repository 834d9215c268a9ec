"""Which checkpoint to resume from, and which to keep."""

import itertools
from pathlib import Path

from trainer.backends.ranks import Ranks
from trainer.checkpoint import disk
from trainer.checkpoint.manifest import find_damage, list_checkpoints
from trainer.errors import InputError
from trainer.messages import warn
from trainer.shared_disk import look_afresh

DAMAGED = "damaged-"


def newest_sound(root: Path, ranks: Ranks) -> Path | None:
    """Damaged ones that are newer are set aside. If none is sound, nothing is touched."""
    damaged: dict[Path, str] = {}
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


def shared_damage(folder: Path, ranks: Ranks) -> str | None:
    look_afresh(folder)
    return next(filter(None, ranks.each(lambda: find_damage(folder, ranks.rank, ranks.size))), None)


def prune(root: Path, keep: int, best: int | None) -> None:
    for step, folder in list(list_checkpoints(root).items())[:-keep]:
        if step != best:
            disk.remove_folder(folder)


def _set_aside(damaged: dict[Path, str]) -> None:
    for folder, damage in damaged.items():
        names = (f"{DAMAGED}{folder.name}{'' if number == 1 else f'-{number}'}" for number in itertools.count(1))
        aside = next(folder.with_name(name) for name in names if not folder.with_name(name).exists())
        folder.rename(aside)
        warn(f"{folder} is damaged: {damage}. It is kept as {aside.name}, and an older checkpoint is used")
