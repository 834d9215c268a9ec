"""A model, its data and the training loop, all yours to edit.

accelerate launch train.py     train, or resume
python train.py --check        look for silent bugs
python train.py --help         every flag
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from trainer import Config, Result, Run, Task, learning_rate, main, make_accelerator, make_optimizer
from trainer import train


@dataclass
class Settings(Config):
    """Tell three spiral arms apart."""

    width: int = 64
    """Units in each hidden layer. Every field here is a flag."""
    lr: float = 1e-2
    """The peak learning rate."""


def spirals(points: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    arm, radius = torch.randint(3, (points,), generator=generator), 0.2 + torch.rand(points, generator=generator)
    angle = 2 * math.pi * arm / 3 + 4 * radius + 0.2 * torch.randn(points, generator=generator)
    return TensorDataset(2 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm)


def loss(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A dict holds sums, which the loop divides by the count of the whole global batch. A mean may stand alone."""
    points, arms = batch
    logits = model(points)
    return {"loss": F.cross_entropy(logits, arms, reduction="sum"), "accuracy": (logits.argmax(1) == arms).sum()}


def build(config: Settings) -> Task:
    width = config.width
    model = nn.Sequential(nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 3))
    return Task(model=model, train_data=spirals(3000), val_data="holdout", loss=loss)


if __name__ == "__main__":
    main(build, Settings, loop=train)
