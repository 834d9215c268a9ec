"""From a config and a `build` to a task that is ready to train."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from trainer.config import Config
from trainer.data.batches import Data, fingerprint, open_data
from trainer.data.indexed import Rows
from trainer.errors import InputError
from trainer.seeding import derive, seed_globals
from trainer.task import Build, RecipeTask, Task
from trainer.training.sums import checked


@dataclass
class Setup:
    task: Task
    config: Config
    train: Data
    val: Data | None

    def fingerprints(self) -> dict[str, str | None]:
        return {"train": fingerprint(self.train), "val": fingerprint(self.val)}


def set_up(
    build: Build | Task, config: Config, earlier: Path | None, accumulation: int = 1, processes: int = 1
) -> Setup:
    """`earlier` holds the assets of the run that this one resumes or starts from."""
    seed_globals(derive(config.seed, "build"))
    config = replace(config)  # a user's `build` may fill in settings
    task = build if isinstance(build, Task) else build(config, earlier) if config._recipe else build(config)
    if isinstance(task, RecipeTask):
        config = task.config
    if not isinstance(task, Task):
        raise InputError(f"build returned a {type(task).__name__}. Let it return a trainer.Task")
    if not isinstance(task.model, nn.Module):
        raise InputError(f"the task's model is a {type(task.model).__name__}. Give it an nn.Module")
    if not task.model.training:  # as from_pretrained leaves it
        task.model.train()
    train, val = open_data(task)
    if val is None and config.patience is not None:
        raise InputError('--patience needs validation data. Give the task val_data, which may be "holdout"')
    resolved = config._resolved(accumulation, processes, len(train) if isinstance(train, Rows) else None)
    return Setup(replace(task, loss=checked(task.loss)), resolved, train, val)
