"""The optimizer, and the learning rate as a function of the step."""

import math
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainer.backends.blocks import repeated_blocks
from trainer.config import Config
from trainer.errors import InputError
from trainer.messages import warn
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
        if not any(math.isclose(group["lr"], config.lr) for group in optimizer.param_groups):
            rates = ", ".join(f"{group['lr']:g}" for group in optimizer.param_groups)
            warn(f"the task's optimizer peaks at {rates}, and train/lr shows --lr {config.lr:g}. Build it on config.lr")
    else:
        hidden = _hidden_matrices(task.model) if config.optimizer == "muon" else set()
        groups = _groups([parameter for parameter in trainable if parameter not in hidden], config)
        fused = all(parameter.is_floating_point() for parameter in trainable)
        parts: list[Optimizer] = [torch.optim.AdamW(groups, lr=config.lr, betas=BETAS, fused=fused)] if groups else []
        if hidden:
            matrices = [parameter for parameter in trainable if parameter in hidden]
            # Scaled so that AdamW's rate and weight decay suit it too.
            parts.append(torch.optim.Muon(matrices, config.lr, config.weight_decay, adjust_lr_fn="match_rms_adamw"))
        optimizer = Combined(parts) if len(parts) > 1 else parts[0]
    for group in optimizer.param_groups:
        group["lr_scale"] = float(group["lr"]) / config.lr
    return optimizer


def _groups(parameters: list[nn.Parameter], config: Config) -> list[dict[str, Any]]:
    """By weight decay, and by the `lr_scale` attribute that a parameter may have."""
    alike: dict[tuple[bool, float], list[nn.Parameter]] = {}
    for parameter in parameters:
        alike.setdefault((parameter.ndim < 2, getattr(parameter, "lr_scale", 1.0)), []).append(parameter)
    return [
        {"params": members, "weight_decay": 0.0 if is_vector else config.weight_decay, "lr": config.lr * scale}
        for (is_vector, scale), members in sorted(alike.items(), key=lambda item: item[0])
    ]


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Those inside the repeated blocks. Embeddings and heads do better with AdamW."""
    inside = (parameter for block in repeated_blocks(model) for parameter in block.parameters())
    if not (matrices := {parameter for parameter in inside if parameter.ndim == 2 and parameter.requires_grad}):
        raise InputError("--optimizer muon found no weight matrix in a repeated block of this model. Use adamw")
    return matrices


class Combined(Optimizer):
    """Several optimizers as one, which owns the groups and the state."""

    def __init__(self, parts: list[Optimizer]) -> None:
        self._parts = [(part, len(part.param_groups)) for part in parts]
        super().__init__([group for part in parts for group in part.param_groups], {})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        groups = iter(self.param_groups)
        for part, count in self._parts:
            # Handed over each time, since Accelerate replaces both when it prepares the optimizer.
            part.param_groups, part.state = [next(groups) for _ in range(count)], self.state
            part.step()
