"""The optimizer, and the learning rate as a function of the step."""

import math
from typing import Any

import torch
from torch.optim import Optimizer

from trainer.config import Config
from trainer.errors import InputError
from trainer.task import Task

BETAS = (0.9, 0.95)
COSINE_FLOOR = 0.1
WSD_DECAY_SHARE = 0.2


def learning_rate(step: int, config: Config) -> float:
    """The rate of the step that follows `step` finished ones. It is never 0."""
    steps, warmup = config.steps, config.warmup
    if steps is None or warmup is None:
        raise InputError("learning_rate needs --steps and --warmup as numbers. Pass it run.config")
    if step < warmup:
        return config.lr * (step + 1) / warmup
    done = (step - warmup) / max(steps - warmup, 1)
    match config.schedule:
        case "cosine":
            return config.lr * (COSINE_FLOOR + (1 - COSINE_FLOOR) * (1 + math.cos(math.pi * done)) / 2)
        case "linear":
            return config.lr * (1 - done)
        case "wsd":
            return config.lr * min(1, (steps - step) / max(steps * WSD_DECAY_SHARE, 1))
        case _:
            return config.lr


def make_optimizer(task: Task, config: Config) -> Optimizer:
    """The task's optimizer, or fused AdamW. Each group gets an `lr_scale`: its rate relative to `config.lr`."""
    trainable = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
    if not trainable:
        raise InputError("the model has no parameter that requires a gradient, so there is nothing to train")
    if task.optimizer is not None:
        if config.optimizer != "adamw":
            raise InputError(f"--optimizer {config.optimizer} cannot apply: the task brings its own. Drop the flag")
        optimizer = task.optimizer(task.model, config)
    else:
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trainable if p.ndim >= 2], "weight_decay": config.weight_decay},
            {"params": [p for p in trainable if p.ndim < 2], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        fused = all(parameter.is_floating_point() for parameter in trainable)
        optimizer = torch.optim.AdamW(groups, lr=config.lr, betas=BETAS, fused=fused)
    for group in optimizer.param_groups:
        group["lr_scale"] = float(group["lr"]) / config.lr
    return optimizer
