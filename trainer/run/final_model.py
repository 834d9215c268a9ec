"""Writes `model/`, which is also what marks a run as finished."""

import math
from pathlib import Path
from typing import Any

from trainer.checkpoint import store
from trainer.checkpoint.export import (
    StateDict,
    checkpoint_others,
    checkpoint_weights,
    in_memory,
    read_model,
    read_others,
    write_model,
)
from trainer.checkpoint.inventory import SUMMARY
from trainer.checkpoint.manifest import folder_name
from trainer.checkpoint.reader import Checkpoint
from trainer.config import KEPT_CHECKPOINTS
from trainer.errors import TrainerError
from trainer.messages import say, warn
from trainer.report.console import figures
from trainer.report.metrics import latest, read_metrics, validation_sets
from trainer.run.assets import mend_assets
from trainer.run.opening import ANOTHER_PLACE_ON_A_STORE, OpenRun
from trainer.storage.locations import Location
from trainer.storage.shared_disk import look_afresh
from trainer.task import Result
from trainer.training.best import Best
from trainer.training.learner import Learner
from trainer.training.learners import Learners


def write_final_model(opened: OpenRun, learners: Learners, last: Location, step: int, best: Best) -> None:
    """From a checkpoint on disk, so that no strategy has to gather its weights. `last` is that of this step."""
    folder, config, ranks = opened.folder, opened.setup.config, opened.ranks
    task = opened.setup.task
    wants_the_best = config.patience is not None or opened.setup.hints.ends_with_the_best
    chosen = best.step if wants_the_best and best.step is not None else step
    if chosen != step and (damage := store.shared_damage(folder.checkpoints / folder_name(chosen), ranks)):
        warn(f"the best checkpoint, of step {chosen}, cannot be used ({damage}), so the model is that of the last step")
        chosen = step
    if best.out_of_patience:
        say(f"stopped early at step {step}: no new best in {config.patience} evaluation(s)")

    def write() -> None:
        store.prune(
            folder.checkpoints, config.keep or KEPT_CHECKPOINTS, best.step
        )  # a kill may have cut the last pruning short
        mend_assets(folder, task.assets)
        records, evaluated = read_metrics(folder.path), chosen if chosen == best.step else best.last_evaluated
        # If that line was lost, an earlier step's figures must not pass for this one's.
        is_logged = evaluated is None or any(line["step"] == evaluated and validation_sets(line) for line in records)
        scores = (latest(records, chosen) if is_logged else {}).items()
        summary = {
            "step": chosen,
            "run_step": step,
            "best_step": best.step,
            "stopped_after_patience": config.patience if best.out_of_patience else None,
            "validation": {tag: value for tag, value in scores if tag.startswith("val/") and math.isfinite(value)},
        }
        try:
            checkpoint = Checkpoint(last if chosen == step else folder.checkpoints / folder_name(chosen))
            write_model(
                checkpoint_weights(checkpoint), checkpoint_others(checkpoint), folder.assets, folder.model, summary
            )
        except OSError as error:
            raise TrainerError(
                f"cannot write {folder.model}: {error.strerror or error}. The last checkpoint is sound; "
                "mend the disk and give the same command"
            ) from error
        if opened.mirror:
            opened.mirror.send_model()
        folder.stop_file.unlink(missing_ok=True)

    ranks.on_main(write)
    if config.ema or chosen != step:
        load_final_model(opened, learners)


def load_final_model(opened: OpenRun, learners: Learners, as_built: bool = False) -> Any:
    """Give the models in memory the weights of `model/`, and return its summary. Those `as_built` may be others."""
    model = opened.mirror.stored.model if opened.mirror and not opened.ranks.is_main else opened.folder.model
    if isinstance(model, Path):
        look_afresh(model)

    def load(learner: Learner, weights: StateDict) -> None:
        if as_built:
            learner.require_the_model_of(weights, f"{learner.name} in {model}" if learner.name else str(model))
        learner.set_weights(weights)

    load(learners.first, read_model(model))
    further = {learner.name: learner for learner in learners.all}
    for name, state in read_others(model):
        if name in further:
            load(further[name], state)
        elif name in learners.extras:
            learners.extras[name].load_state_dict(in_memory(state))
    return _summary(opened)


def _summary(opened: OpenRun) -> dict[str, Any]:
    if (summary := opened.ranks.on_main(opened.folder.summary)) is None:
        raise TrainerError(
            f"{opened.folder.model / SUMMARY} is damaged or gone. Give the same command, which writes it anew"
        )
    return summary


def result_of(opened: OpenRun, step: int) -> Result:
    folder, ranks, as_given = opened.folder, opened.ranks, opened.setup.config.out
    if opened.finished:
        elsewhere = ANOTHER_PLACE_ON_A_STORE if opened.mirror else "another --out"
        say(f"the run in {as_given} has already finished, at step {step}. For a new one, give --fresh or {elsewhere}")
    summary = _summary(opened)
    metrics = ranks.on_main(lambda: latest(read_metrics(folder.path))) | summary["validation"]
    scores = f"  ({figures(summary['validation'], 'val/')})" if summary["validation"] else ""
    also = f" and in {opened.mirror.stored.model}" if opened.mirror else ""
    say(f"the model of step {summary['step']} is in {as_given / folder.model.name}{also}{scores}")
    if (verdict := opened.setup.hints.verdict) and summary["validation"]:
        say(verdict(summary["validation"]))
    return Result(opened.setup.task.model, metrics, step, folder.path)
