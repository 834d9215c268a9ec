"""A user's script over `datasets` streams. It wrote fixtures/format-2-lanes, so what it computes must not change."""

import sys
from dataclasses import dataclass
from pathlib import Path

import datasets
from torch import nn

import trainer


@dataclass
class Settings(trainer.Config):
    steps: int | None = 24
    batch_size: int = 12
    lanes: int = 4
    shuffle_window: int = 10
    log_every: int = 1
    eval_every: int = 12
    save_every: int = 4
    keep: int = 9
    background_save: bool = False
    mixed: bool = False


def features(row):
    return {"x": [row["id"] % 7 / 7, row["id"] % 11 / 11]}


def loss(model, batch):
    errors = model(batch["x"]).squeeze(1) - batch["x"].prod(1)
    return {"loss": errors.square().sum(), "ids": batch["id"].double().square().sum()}


def make_build(data, weights=(3, 2, 1)):
    def build(config):
        mapped = datasets.load_dataset("json", data_files=f"{data}/*.jsonl", split="train", streaming=True)
        train = mapped.filter(lambda row: row["id"] % 5).shuffle(seed=0).map(features)
        if config.mixed:
            own = trainer.source(f"{data}/*.jsonl").skip(60).map(features)
            listed = [{"id": -n} | features({"id": n}) for n in range(1, 30)]
            sources = {"mapped": train, "own": own, "listed": listed}
            train = trainer.mix(sources, dict(zip(sources, weights, strict=True)))
        model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
        return trainer.Task(model=model, train_data=train, val_data="holdout", loss=loss)

    return build


def train(data, weights=(3, 2, 1), **settings):
    return trainer.train(make_build(data, weights), Settings(**settings))


if __name__ == "__main__":
    data, *folders = sys.argv[1:]
    for folder in folders:
        train(data, out=Path(folder), mixed="mixed" in Path(folder).name, workers=int("workers" in Path(folder).name))
