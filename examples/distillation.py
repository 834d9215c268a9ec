"""A small student learns from a frozen teacher, here one that compares a digit with every training example.

accelerate launch examples/distillation.py
"""

from dataclasses import dataclass
from pathlib import Path

import torch.nn.functional as F
from classifier import digits, network
from torch import nn

import trainer


@dataclass
class Settings(trainer.Config):
    out: Path = Path("runs/distillation")
    lr: float = 1e-2
    temperature: float = 2.0
    """Softens both models' probabilities."""


class Neighbours(nn.Module):
    """A stand-in for a large pretrained model: any module can be the teacher."""

    def __init__(self, pixels, labels):
        super().__init__()
        self.known = nn.Parameter(pixels.clone())
        self.classes = nn.Parameter(F.one_hot(labels).float())

    def forward(self, pixels):
        closeness = (2 * pixels @ self.known.T - self.known.square().sum(1)).softmax(1)
        return (closeness @ self.classes + 1e-6).log()


def build(config):
    train, val = digits()
    teacher = Neighbours(*train.tensors)

    def loss(student, batch):
        ours, theirs = ((model(batch[0]) / config.temperature).log_softmax(1) for model in (student, teacher))
        return {
            "loss": F.kl_div(ours, theirs, reduction="sum", log_target=True) * config.temperature**2,
            "accuracy": (ours.argmax(1) == batch[1]).sum(),
            "teacher_accuracy": (theirs.argmax(1) == batch[1]).sum(),
        }

    return trainer.Task(model=network(width=32), frozen={"teacher": teacher}, train_data=train, val_data=val, loss=loss)


if __name__ == "__main__":
    trainer.main(build, Settings)
