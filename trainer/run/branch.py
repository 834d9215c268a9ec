"""--branch-from: the new folder becomes a copy of the old run as it was at that checkpoint, and is then resumed."""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.checkpoint.manifest import MANIFEST, STATE, find_damage, folder_name, list_checkpoints
from trainer.config import Config, settings
from trainer.errors import InputError
from trainer.messages import say
from trainer.report import metrics
from trainer.report.tensorboard import TensorBoard
from trainer.run.folder import RunFolder, require_sound_assets
from trainer.storage import disk
from trainer.storage.locations import Location, RemotePath, location
from trainer.training.optim import learning_rate

BRANCHED_AT = "branched at"
"""Among a run's decisions: the step."""
IS_NEW = "is_a_new_branch"
"""In a record that no start has rewritten yet."""


def trunk_of(branch_from: Any) -> tuple[RunFolder, Location]:
    """The run and its checkpoint. Of a run folder, that is the newest."""
    path = location(branch_from).absolute()
    if (path / MANIFEST).exists():
        run, checkpoint = RunFolder(path.resolve().parent.parent), path
    else:
        run = RunFolder(path).where_it_counts()
        if not (kept := list_checkpoints(run.checkpoints)):
            raise InputError(f"--branch-from {branch_from} is no checkpoint. Give one such as RUN/checkpoints/step-N")
        checkpoint = kept[max(kept)]
    if run.record() is None or run.of_own_loop:
        raise InputError(
            f"--branch-from {branch_from} is not in the folder of a task's run. Put it back, or take its weights alone "
            "with --init-from"
        )
    return run, checkpoint


def wants_a_copy(folder: RunFolder, config: Config) -> bool:
    record = folder.record() if folder.has_progress() else None
    if config.branch_from is None or record is None or record.get(IS_NEW):
        return config.branch_from is not None
    if (stored := record["settings"].get("branch_from")) != settings(config)["branch_from"]:
        raise InputError(
            f"{config.out} holds a run that {f'branched from {stored}' if stored else 'is no branch'}, so "
            f"--branch-from {config.branch_from} would have no effect. Give another --out, or --fresh"
        )
    return False


def copy_the_trunk(folder: RunFolder, config: Config) -> None:
    """The checkpoint comes last, since with it the folder counts as a run."""
    if config.checkpoints:
        raise InputError("a branch begins on a disk, so --branch-from cannot be given with --checkpoints. Drop one")
    trunk, checkpoint = trunk_of(config.branch_from)
    if damage := find_damage(checkpoint):
        raise InputError(f"{checkpoint} is damaged: {damage}. Choose another checkpoint")
    require_sound_assets(trunk)
    step, record = disk.read_json(checkpoint / MANIFEST)["step"], trunk.record() or {}
    folder.claim()
    for earlier in (folder.checkpoints, folder.assets, folder.path / "tensorboard"):  # of a start that was refused
        if earlier.exists():
            disk.remove_folder(earlier)
    own = {name: value for name, value in record.items() if name not in ("id", "store")}
    own["settings"] = record["settings"] | disk.read_json(checkpoint / STATE)["settings"]
    own["changes"] = [change for change in record["changes"] if change["step"] < step]
    folder.replace_record(own | {"decisions": record.get("decisions", {}) | {BRANCHED_AT: step}, IS_NEW: True})
    if trunk.assets.exists():
        _copy(trunk.assets, folder.assets)
    lines = [line for line in metrics.read_metrics(trunk.path) if line["step"] <= step]
    metrics.write_all(folder.path, lines)
    with closing(TensorBoard(folder.path / "tensorboard", 0)) as curves:
        for line in lines:
            curves.log(line["step"], metrics.values_in(line))
    folder.checkpoints.mkdir()
    _copy(checkpoint, folder.checkpoints / folder_name(step))
    folder.saved_mark.touch()
    say(f"branching from step {step} of {trunk.path}")


def _copy(source: Location, target: Path) -> None:
    with disk.new_folder(target) as scratch:
        if isinstance(source, RemotePath):
            for name, _ in source.files():
                (source / name).download(disk.path_within(scratch, name))
        else:
            shutil.copytree(source, scratch, dirs_exist_ok=True)


def with_the_branchs_length(config: Config, record: dict[str, Any]) -> Config:
    """Without a length, a branch ends with its cool-down, or else where the old run did."""
    if (step := record.get("decisions", {}).get(BRANCHED_AT)) is None or config._has_a_length:
        return config
    return replace(config, steps=step + config.cooldown if config.cooldown else record["settings"]["steps"])


def refuse_another_past(config: Config, record: dict[str, Any]) -> None:
    if not record.get(IS_NEW):
        return
    if (config.steps or 0) < (least := record["decisions"][BRANCHED_AT] + (config.cooldown or 1)):
        raise InputError(
            f"--steps counts from the old run's start, so this branch needs at least {least:,} and has "
            f"{config.steps:,}. Raise it, or leave it out"
        )
    if not (config.allow_change or free_settings(config, record)):
        raise InputError(
            "the old run's rate at that checkpoint is not this schedule's, so it would jump. Branch where the rate is "
            "still constant, with the same --schedule; or add --allow-change"
        )


def free_settings(config: Config, record: dict[str, Any]) -> set[str]:
    """A new branch may end otherwise, if its schedule would have led to the same rate."""
    if not record.get(IS_NEW):
        return set()
    old, step = record["settings"], record["decisions"][BRANCHED_AT] - 1
    ours = replace(config, lr=1.0, warmup=old["warmup"])
    theirs = replace(ours, steps=old["steps"], schedule=old["schedule"], cooldown=old.get("cooldown"))
    return {"steps", "cooldown"} if learning_rate(step, ours) == learning_rate(step, theirs) else set()
