"""A digit classifier, monitored by macro F1 and AUC on two validation sets.

The examples need the `examples` extra. The digits are those of Alpaydin and Kaynak (UCI), as scikit-learn ships them.

accelerate launch examples/classifier.py
accelerate launch examples/classifier.py --monitor clean/auc --patience 3 --out runs/by-auc
"""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

import trainer


@dataclass
class Settings(trainer.Config):
    out: Path = Path("runs/classifier")
    lr: float = 3e-3
    eval_every: int = 100
    monitor: str = "noisy/f1"


def digits():
    """8×8 pixels from 0 to 1, and their labels: 1,400 for training and 397 for validation."""
    pixels, labels = load_digits(return_X_y=True)
    pixels, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels)
    return TensorDataset(pixels[:1400], labels[:1400]), TensorDataset(pixels[1400:], labels[1400:])


def network(width=256):
    layers = [nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Dropout(0.2)) for inputs in (64, width)]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def loss(model, batch):
    logits, labels = model(batch[0]), batch[1]
    right, eights = logits.argmax(1) == labels, labels == 8
    return {
        "loss": F.cross_entropy(logits, labels, reduction="sum"),
        "accuracy": right.sum(),
        "recall_of_8": ((right & eights).sum(), eights.sum()),  # a sum with a divisor of its own
    }


def outputs(model, batch):
    return {"probabilities": model(batch[0]).softmax(1), "labels": batch[1]}


def metrics(outputs):
    """Gets the outputs of a whole validation set."""
    probabilities, labels = outputs["probabilities"], outputs["labels"]
    return {
        "f1": f1_score(labels, probabilities.argmax(1), average="macro"),
        "auc": roc_auc_score(labels, probabilities, multi_class="ovr"),
    }


def build(config):
    train, clean = digits()
    pixels, labels = clean.tensors
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))
    sets = {"clean": clean, "noisy": TensorDataset(pixels + 0.3 * noise, labels)}
    return trainer.Task(model=network(), train_data=train, val_data=sets, loss=loss, outputs=outputs, metrics=metrics)


if __name__ == "__main__":
    trainer.main(build, Settings)
