"""Writes `model/`, which is also what marks a run as finished."""

import math
from typing import Any

from trainer.backends.ranks import Ranks
from trainer.checkpoint import store
from trainer.checkpoint.export import checkpoint_weights, read_model, write_model
from trainer.checkpoint.manifest import folder_name
from trainer.checkpoint.reader import Checkpoint
from trainer.config import Config
from trainer.errors import TrainerError
from trainer.messages import say, warn
from trainer.report.console import figures
from trainer.report.metrics import latest, read_metrics
from trainer.run.folder import RunFolder
from trainer.run.opening import Opened
from trainer.task import Result
from trainer.training.best import Best
from trainer.training.learner import Learner


def finish(opened: Opened, step: int, best: Best, learner: Learner) -> Result:
    folder, config, ranks = opened.folder, opened.setup.config, opened.ranks
    if opened.finished:
        say(f"the run in {folder.path} has already finished, at step {step}. For a new one, give another --out")
    else:
        write_final_model(folder, config, ranks, step, best)
    summary: Any = ranks.on_main(folder.summary)
    if opened.finished or config.ema or summary["step"] != step:
        learner.set_weights(read_model(folder.model))
    metrics = ranks.on_main(lambda: latest(read_metrics(folder.path))) | summary["validation"]
    scores = f"  ({figures(summary['validation'], 'val/')})" if summary["validation"] else ""
    say(f"the model of step {summary['step']} is in {folder.model}{scores}")
    return Result(opened.setup.task.model, metrics, step, folder.path)


def write_final_model(folder: RunFolder, config: Config, ranks: Ranks, step: int, best: Best) -> None:
    """From the checkpoint on disk, so that no strategy has to gather its weights."""
    chosen = best.step if config.patience is not None and best.step is not None else step
    if chosen != step and (damage := store.shared_damage(folder.checkpoints / folder_name(chosen), ranks)):
        warn(f"the best checkpoint, of step {chosen}, cannot be used ({damage}), so the model is that of the last step")
        chosen = step
    if best.out_of_patience:
        say(f"stopped early at step {step}: no new best in {config.patience} evaluation(s)")

    def write() -> None:
        store.prune(folder.checkpoints, config.keep, best.step)  # a kill may have cut the last pruning short
        scores = latest(read_metrics(folder.path), chosen).items()
        summary = {
            "step": chosen,
            "run_step": step,
            "stopped_after_patience": config.patience if best.out_of_patience else None,
            "validation": {tag: value for tag, value in scores if tag.startswith("val/") and math.isfinite(value)},
        }
        try:
            weights = checkpoint_weights(Checkpoint(folder.checkpoints / folder_name(chosen)))
            write_model(weights, folder.assets, folder.model, summary)
        except OSError as error:
            raise TrainerError(
                f"cannot write {folder.model}: {error.strerror or error}. The last checkpoint is sound; "
                "mend the disk and give the same command"
            ) from error
        folder.stop_file.unlink(missing_ok=True)

    ranks.on_main(write)
