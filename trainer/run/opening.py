"""Locks the run folder, builds the task, and refuses a command that does not continue the folder's run."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from trainer.config import Config
from trainer.errors import InputError, Stopped, TrainerError
from trainer.formats.records import rules_of
from trainer.formats.streams import stream_reader
from trainer.lazy.deferred_models import is_deferred
from trainer.messages import warn
from trainer.parallel.ranks import Ranks
from trainer.process.launcher import read_launch, restart_count
from trainer.report.trackers import require_trackers
from trainer.rules import following
from trainer.run import branch
from trainer.run.assets import mend_assets
from trainer.run.changes import allowed_changes, refuse_other_first_weights
from trainer.run.choices import with_earlier_choices
from trainer.run.folder import RunFolder
from trainer.run.fresh import begin_afresh
from trainer.run.mirror import Mirror
from trainer.run.warm_start import decide_on_another_order, warm_start
from trainer.storage import disk
from trainer.storage.locations import Location, local_copy, location
from trainer.storage.shared_disk import comes_into_view
from trainer.task import Build, Earlier, Task
from trainer.training.frozen import fingerprint
from trainer.training.reuse import refuse_a_trained_model
from trainer.training.setup import Setup, set_up

ANOTHER_PLACE_ON_A_STORE = "another --out and another --checkpoints"


@dataclass(frozen=True)
class OpenRun:
    """What is settled before the first step."""

    accelerator: Accelerator
    ranks: Ranks
    folder: RunFolder
    mirror: Mirror | None
    setup: Setup
    data: dict[str, Any]
    """Fingerprints of the data and of the frozen models."""
    changes: list[dict[str, Any]]
    """The settings that differ from those of the stored run, with --allow-change."""
    length_flag: str
    """--steps or --epochs, whichever the user gave."""
    resumes: bool
    finished: bool
    record: dict[str, Any]
    """config.json as the start before this one left it; empty for a new run."""
    may_split: bool
    """Neither a flag nor the launcher says how the batch is split."""
    names_the_micro_batch: bool
    insists_on_compiling: bool
    init_from: Location | None
    directory: str
    """The one in which the run was started."""


@contextmanager
def open_run(accelerator: Accelerator, build: Build | Task, config: Config, ranks: Ranks) -> Iterator[OpenRun]:
    # Absolute, since the program may change its directory.
    directory, out = os.getcwd(), Path(config.out).absolute()
    mirror = Mirror(config.checkpoints, out) if config.checkpoints else None
    folder = RunFolder(out, mirror.root if mirror else None)
    init_from = None if config.init_from is None else location(config.init_from).absolute()
    rules_apply = ExitStack()
    try:
        require_trackers(config.trackers)
        is_restart = not ranks.everywhere(restart_count() == 0)  # each machine counts its own
        ranks.on_main(lambda: _claim_and_check(folder, mirror, config, is_restart))
        if mirror:
            lease_number = ranks.on_main(lambda: mirror.lease.number)
            ranks.each(lambda: mirror.join(lease_number, ranks.rank))
        record, insists_on_compiling = ranks.on_main(lambda: folder.begun() or {}), bool(config.compile)
        config = branch.with_the_branchs_length(config, record)
        config = replace(config, warmup=ranks.on_main(lambda: folder.with_its_warmup(config).warmup))
        rules = rules_apply.enter_context(following(rules_of(record)))
        names_the_micro_batch, resumes = config.micro_batch_size is not None, ranks.on_main(folder.has_progress)
        if resumes:
            refuse_other_first_weights(config, record)
        is_split = config.micro_batch_size or config.grad_accum or read_launch().accumulation
        may_split = not (is_split or config.same_bits or config.batch_tokens)
        config = with_earlier_choices(config, accelerator, record)
        earlier = _earlier(mirror.stored if mirror else folder, config, ranks)
        accumulation, as_stream = accelerator.gradient_accumulation_steps, stream_reader(record)
        once_opened = None if resumes or not ranks.is_main else decide_on_another_order
        setup = ranks.main_first(
            lambda: set_up(build, config, earlier, accumulation, ranks.size, as_stream, once_opened), rules.decisions
        )
        if setup.config.init_from is not None:  # a recipe may have found one
            init_from = init_from or location(setup.config.init_from).absolute()
        if not resumes and init_from is None:
            ranks.each(lambda: refuse_a_trained_model(setup.task.model, build))
        epochs, length_flag = config.epochs, "--steps" if config.epochs is None else "--epochs"
        config, data = setup.config, ranks.on_main(setup.fingerprints) | _frozen_fingerprints(setup.task, ranks)
        branch.refuse_another_past(config, record)
        ranks.on_main(folder.claim)
        if mirror is None:
            require_shared(folder, ranks)
        changes = ranks.on_main(lambda: allowed_changes(folder, config, data, epochs))
        if changes:
            ranks.on_main(lambda: _refuse_idle_changes(folder, config, changes, length_flag))
        if ranks.on_main(lambda: mend_assets(folder, setup.task.assets)) and mirror:
            ranks.on_main(mirror.send_assets)
        finished = ranks.on_main(lambda: _is_finished(folder, mirror, config))
        if init_from is not None and not resumes:
            warm_start(setup.task, init_from, ranks)
        yield OpenRun(
            accelerator=accelerator,
            ranks=ranks,
            folder=folder,
            mirror=mirror,
            setup=setup,
            data=data,
            changes=changes,
            length_flag=length_flag,
            resumes=resumes,
            finished=finished,
            record=record,
            may_split=may_split and accumulation == 1,
            names_the_micro_batch=names_the_micro_batch,
            insists_on_compiling=insists_on_compiling,
            init_from=init_from,
            directory=directory,
        )
    except (OSError, TrainerError) as error:
        folder.verify()  # it may be the cause
        if mirror and isinstance(error, TrainerError):  # a new folder alone would fetch the same run again
            error.args = (str(error).replace("another --out", ANOTHER_PLACE_ON_A_STORE),)
        raise
    finally:
        rules_apply.close()
        folder.release()
        if mirror:
            mirror.lease.release()


def _refuse_idle_changes(folder: RunFolder, config: Config, changes: list[dict[str, Any]], length_flag: str) -> None:
    if not folder.is_finished(config.steps, config.patience):
        return
    summary, names = folder.summary() or {}, (change["setting"] for change in changes)
    changed = ", ".join(length_flag if name == "--steps" else name for name in names)
    raised = [length_flag] if summary["run_step"] >= config.steps else []
    if is_early := bool(config.patience) and summary["stopped_after_patience"] == config.patience:
        raised.append("--patience")
    raise InputError(
        f"the run has finished{f', by --patience {config.patience}' if is_early else ''}, so a change to {changed} can "
        f"have no effect. Also raise {' and '.join(raised)}"
    )


def _is_finished(folder: RunFolder, mirror: Mirror | None, config: Config) -> bool:
    """A run whose model is damaged goes on from its last checkpoint, and so writes it again."""
    for run in (folder, mirror.stored) if mirror else (folder,):
        if damage := run.model_damage():
            warn(f"the model in {run.model} is damaged ({damage}), so it is written anew")
            return False
    return folder.is_finished(config.steps, config.patience)


def _claim_and_check(folder: RunFolder, mirror: Mirror | None, config: Config, is_restart: bool) -> None:
    """Refuse what can be refused already. A new folder is only made once the build has worked."""
    if folder.of_own_loop:
        raise InputError(f"{folder.path} holds the checkpoints of a script with its own loop. Give another --out")
    if folder.path.exists():
        folder.claim()
    if mirror:
        mirror.claim()
    if config.fresh and config.branch_from and Path(config.branch_from).resolve().is_relative_to(folder.path.resolve()):
        raise InputError("--fresh would move aside the run that --branch-from names. Give another --out")
    if config.fresh:
        begin_afresh(folder, mirror, config, is_restart or "SLURM_RESTART_COUNT" in os.environ)
    if branch.wants_a_copy(folder, config):
        branch.copy_the_trunk(folder, config)
    if mirror:
        mirror.fetch(folder)
    elif folder.has_progress() and (url := folder.store_url()):
        raise InputError(f"the run in {folder.path} keeps its checkpoints on a store. Add --checkpoints {url}")
    if not folder.path.exists():
        return
    if is_restart and folder.is_stopped_for_good():
        raise Stopped("the run was stopped on purpose, so the launcher's restart does not resume it")
    folder.stopped_mark.unlink(missing_ok=True)
    allowed_changes(folder, config)


def _earlier(folder: RunFolder, config: Config, ranks: Ranks) -> Earlier | None:
    """The main process decides, so that a machine with an outdated view of the disk does not build another task."""
    if not (found := ranks.on_main(lambda: str(folder.earlier_assets(config.init_from) or ""))):
        return None
    if isinstance(assets := location(found), Path):
        _require_in_view(assets, found, ranks)
    return Earlier(local_copy(assets), ranks.on_main(folder.resumes_with_its_assets))


def _frozen_fingerprints(task: Task, ranks: Ranks) -> dict[str, str]:
    found = {}
    for name, module in task.frozen.items():
        found[f"frozen model {name}"] = first = ranks.on_main(partial(fingerprint, module))
        # Deferred weights would be read whole for it. FSDP compares their seeds instead.
        if not ranks.everywhere(ranks.is_main or is_deferred(module) or fingerprint(module) == first):
            raise InputError(f"the processes built the frozen {name} with different weights. Make it inside `build`")
    return found


def require_shared(folder: RunFolder, ranks: Ranks) -> None:
    """By a new file, since each machine may have a folder of that name on a disk of its own."""
    if ranks.size == 1:
        return
    probe = disk.scratch_for(folder.path / ranks.on_main(lambda: uuid.uuid4().hex), "probe")
    ranks.on_main(probe.touch)
    try:
        _require_in_view(probe, f"--out {folder.path}", ranks)
    finally:
        if ranks.is_main:
            probe.unlink(missing_ok=True)


def _require_in_view(path: Path, name: str, ranks: Ranks) -> None:
    if not all(seen := ranks.each(lambda: comes_into_view(path))):
        raise InputError(
            f"rank {seen.index(False)} cannot see {name}. Put it on a shared disk, or add --checkpoints URL"
        )
