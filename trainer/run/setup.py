"""From a config and a `build` to a task that is ready to train, and the lines that say what will run."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from trainer.backends.ranks import Ranks
from trainer.config import Config
from trainer.data.batches import Data, fingerprint, open_data
from trainer.data.indexed import Rows
from trainer.errors import InputError
from trainer.evaluate import checked
from trainer.messages import listing, say, tallies
from trainer.seeding import derive, seed_globals
from trainer.task import Build, Task


@dataclass
class Setup:
    task: Task
    config: Config
    train: Data
    val: Data | None

    def fingerprints(self) -> dict[str, str | None]:
        return {"train": fingerprint(self.train), "val": fingerprint(self.val)}


def set_up(build: Build | Task, config: Config, accumulation: int = 1, processes: int = 1) -> Setup:
    seed_globals(derive(config.seed, "build"))
    config = replace(config)  # `build` may fill in settings that depend on the data
    task = build if isinstance(build, Task) else build(config)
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


def set_up_everywhere(build: Build | Task, config: Config, accelerator: Accelerator, ranks: Ranks) -> Setup:
    """The main process goes first, so that it downloads and caches what the others then find."""
    made: list[Setup] = []

    def make() -> None:
        made.append(made[0] if made else set_up(build, config, accelerator.gradient_accumulation_steps, ranks.size))

    ranks.on_main(make)
    ranks.each(make)
    return made[0]


def launch_facts(accelerator: Accelerator, strategy: str) -> dict[str, Any]:
    precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
    processes, device = accelerator.num_processes, accelerator.device.type
    return {"device": device, "processes": processes, "strategy": strategy or "single", "precision": precision}


def announce(setup: Setup, accelerator: Accelerator, strategy: str, shapes: dict[str, int], frozen: set[str]) -> None:
    config, facts, device = setup.config, launch_facts(accelerator, strategy), accelerator.device
    backend = accelerator.state.dynamo_plugin.backend.value.lower()
    where = f"cpu, {torch.get_num_threads()} thread(s)" if device.type == "cpu" else str(device)
    where += f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    processes = f"{accelerator.num_processes} process{'es' * (accelerator.num_processes > 1)}"
    parts = [f"device {where}", processes, strategy, facts["precision"], f"compiled ({backend})" * (backend != "no")]
    say(" | ".join(filter(None, parts)))
    say(
        f"batch {config.batch_size} = {config.micro_batch_size} micro × {config.grad_accum} accumulation × {processes}"
        f" | {config.steps:,} steps"
    )
    trainable = f" ({sum(size for name, size in shapes.items() if name not in frozen):,} trainable)" * bool(frozen)
    sizes = f"train {_size(setup.train, None)} | validation {_size(setup.val, config.val_rows)}"
    say(f"{sum(shapes.values()):,} parameters{trainable} | {sizes}")
    if isinstance(setup.train, Rows) and setup.train.counts:
        say(f"while preparing the data: {tallies(setup.train.counts)}")
    modules = dict(setup.task.model.named_modules())
    resting = [
        name for name, module in modules.items() if not module.training and modules[name.rpartition(".")[0]].training
    ]
    if resting:
        say(f"left in eval mode, as the task has them: {listing(resting, 3)}")


def _size(data: Data | None, most: int | None) -> str:
    if isinstance(data, Rows):
        return f"{min(len(data), most or len(data)):,} examples"
    return "none" if data is None else "held out of the stream" if data.holdout == "only" else "streamed"
