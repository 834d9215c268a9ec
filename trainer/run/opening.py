"""Locks the run folder, builds the task, and refuses a command that does not continue the folder's run."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from trainer.backends.launcher import restart_count
from trainer.backends.ranks import Ranks
from trainer.checkpoint import disk
from trainer.config import Config
from trainer.errors import InputError, Stopped
from trainer.report.trackers import require_trackers
from trainer.run.folder import RunFolder
from trainer.run.warm_start import warm_start
from trainer.shared_disk import comes_into_view
from trainer.task import Build, Task
from trainer.training.frozen import fingerprint
from trainer.training.setup import Setup, set_up


@dataclass(frozen=True)
class Opened:
    """What is settled before the first step."""

    accelerator: Accelerator
    ranks: Ranks
    folder: RunFolder
    setup: Setup
    data: dict[str, Any]
    """Fingerprints of the data and of the frozen models."""
    changes: list[dict[str, Any]]
    """The settings that differ from those of the stored run, with --allow-change."""
    finished: bool


@contextmanager
def open_run(accelerator: Accelerator, build: Build | Task, config: Config, ranks: Ranks) -> Iterator[Opened]:
    folder = RunFolder(config.out)
    try:
        require_trackers(config.trackers)
        is_restart = not ranks.everywhere(restart_count() == 0)  # each machine counts its own
        ranks.on_main(lambda: _look_before_the_build(folder, config, is_restart))
        config = replace(config, warmup=ranks.on_main(lambda: folder.with_its_warmup(config).warmup))
        accumulation, earlier = accelerator.gradient_accumulation_steps, _earlier_assets(folder, config, ranks)
        release_1_order = ranks.on_main(folder.has_release_1_order)
        setup = ranks.main_first(lambda: set_up(build, config, earlier, accumulation, ranks.size, release_1_order))
        config, data = setup.config, ranks.on_main(setup.fingerprints) | _frozen_fingerprints(setup.task, ranks)
        ranks.on_main(folder.claim)
        _require_shared(folder, ranks)
        changes = ranks.on_main(lambda: folder.changes(config, data))
        finished = ranks.on_main(lambda: folder.is_finished(config.steps, config.patience))
        if finished and changes:
            changed = ", ".join(change["setting"] for change in changes)
            raise InputError(f"the run has finished, so a change to {changed} can have no effect. Also raise --steps")
        if config.init_from is not None and not ranks.on_main(folder.has_progress):
            warm_start(setup.task, Path(config.init_from))
        yield Opened(accelerator, ranks, folder, setup, data, changes, finished)
    finally:
        folder.lock.release()


def _look_before_the_build(folder: RunFolder, config: Config, is_restart: bool) -> None:
    """Refuse what can be refused already. A new folder is only made once the build has worked."""
    if not folder.path.exists():
        return
    folder.claim()
    if is_restart and folder.is_stopped_for_good():
        raise Stopped("the run was stopped on purpose, so the launcher's restart does not resume it")
    folder.stopped_mark.unlink(missing_ok=True)
    folder.changes(config)


def _earlier_assets(folder: RunFolder, config: Config, ranks: Ranks) -> Path | None:
    """The main process decides, so that a machine with an outdated view of the disk does not build another task."""
    if not (found := ranks.on_main(lambda: str(folder.earlier_assets(config.init_from) or ""))):
        return None
    if not all(seen := ranks.each(lambda: comes_into_view(Path(found)))):
        raise InputError(f"rank {seen.index(False)} cannot see {found}. Put it on a shared disk")
    return Path(found)


def _frozen_fingerprints(task: Task, ranks: Ranks) -> dict[str, str]:
    found = {}
    for name, module in task.frozen.items():
        found[f"frozen model {name}"], *others = ranks.gather(fingerprint(module))
        if set(others) - {found[f"frozen model {name}"]}:
            raise InputError(f"the processes built the frozen {name} with different weights. Make it inside `build`")
    return found


def _require_shared(folder: RunFolder, ranks: Ranks) -> None:
    """By a new file, since each machine may have a folder of that name on a disk of its own."""
    if ranks.size == 1:
        return
    witness = disk.scratch_for(folder.path / ranks.on_main(lambda: uuid.uuid4().hex), "witness")
    ranks.on_main(witness.touch)
    seen = ranks.each(lambda: comes_into_view(witness))
    ranks.on_main(witness.unlink)
    if not all(seen):
        raise InputError(f"rank {seen.index(False)} cannot see --out {folder.path}. Put it on a shared disk")
