"""A small task with every awkward feature, and a script that trains it several times in one launch.

The model has dropout, BatchNorm, a channels-last convolution, a transposed, a tied and a frozen weight. Rows have
unequal numbers of targets, and the transform draws from all three global generators.
"""

import itertools
import json
import math
import os
import random
import signal
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import trainer
from trainer.cli.arguments import parse
from trainer.cli.script import exit_after

VOCABULARY, WIDTH = 23, 48


@dataclass
class ToyConfig(trainer.Config):
    steps: int | None = 20
    batch_size: int = 12
    lr: float = 3e-3
    log_every: int = 1
    eval_every: int = 5
    save_every: int = 5
    shuffle_window: int = 32
    rows: int = 60
    held: int = 10
    stream: bool = False
    dropout: float = 0.3
    batch_norm: bool = True
    fault: str = field(default="", metadata={"resume": "free"})
    """WHAT@STEP[,STEP...][:RANK]. It strikes once in a run folder if it is a signal or an error."""


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.mix = nn.Conv2d(WIDTH, WIDTH, (3, 1), padding=(1, 0), bias=False).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(WIDTH) if config.batch_norm else nn.Identity()
        self.dropout = nn.Dropout(config.dropout)
        self.transposed = nn.Parameter((torch.randn(WIDTH, WIDTH) * 0.05).T)

    def forward(self, x):
        mixed = self.norm(self.mix(x.transpose(1, 2)[..., None]))[..., 0].transpose(1, 2)
        return x + self.dropout(F.gelu(mixed).contiguous()) @ self.transposed


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.blocks = nn.ModuleList(Block(config) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, noise):
        x = self.frozen(self.embedding(tokens)) + noise[:, None, None]
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def make_rows(first, count):
    return [
        {"id": number, "tokens": [(number + 3 * at) % VOCABULARY for at in range(2 + number * 7 % 11)]}
        for number in range(first, first + count)
    ]


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def augment(row):
    return row | {"noise": (random.random() + np.random.rand() + torch.rand(()).item()) * 0.05}


def collate(rows):
    tokens = torch.tensor([row["tokens"] + [-100] * (12 - len(row["tokens"])) for row in rows])
    extras = {"noise": torch.tensor([row["noise"] for row in rows]), "id": torch.tensor([row["id"] for row in rows])}
    return {"inputs": tokens[:, :-1].clamp(min=0), "targets": tokens[:, 1:]} | extras


def count(batch):
    return (batch["targets"] >= 0).sum()


def loss(model, batch):
    logits = model(batch["inputs"], batch["noise"])
    total = F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")
    return {"loss": total, "accuracy": (logits.argmax(-1) == batch["targets"]).sum(), "ids": batch["id"].sum()}


class Faults:
    step = 0
    """The step under way, from 1. `train` keeps it up to date."""

    def __init__(self, config):
        self.what, _, when = config.fault.partition("@")
        steps, _, rank = when.partition(":")
        self.steps = (
            {int(step) for step in steps.split(",") if step} if os.environ.get("RANK", "0") == (rank or "0") else ()
        )
        self.struck = Path(f"{config.out}.struck")

    def __call__(self, model, batch):
        due = Faults.step in self.steps and model.training != self.what.startswith("eval-")
        what = self.what.removeprefix("eval-") if due else ""
        if what == "nan-input":
            batch = batch | {"noise": batch["noise"] * math.nan}
        sums = loss(model, batch)
        if what == "nan-loss":  # with a finite gradient
            sums["loss"] = sums["loss"] + math.inf
        elif what == "nan-buffer":  # with both finite
            next(part for part in model.modules() if isinstance(part, nn.BatchNorm2d)).running_var.data[0] = math.inf
        elif what == "nan-gradient":  # with a finite loss
            sums["loss"].register_hook(lambda grad: grad * math.nan)
        elif what in ("raise", "wait") or what.startswith("SIG"):
            self.strike_once(what)
        return sums

    def strike_once(self, what):
        if self.struck.exists():
            return
        self.struck.write_text(str(os.getpid()))
        if what == "raise":
            raise ValueError("the planted fault")
        if what == "wait":  # until the test has done its part
            while not self.struck.with_suffix(".go").exists():
                time.sleep(0.02)
        else:
            os.kill(os.getpid(), getattr(signal, what))


def build(config):
    kind = Rows if config.stream else list
    return trainer.Task(
        model=Model(config),
        train_data=kind(make_rows(0, config.rows)),
        val_data=kind(make_rows(1000, config.held)) if config.held else None,
        loss=Faults(config),
        transform=augment,
        val_transform=augment,
        collate=collate,
        count=count,
    )


def regression(config=None, **changes):
    inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    task = trainer.Task(
        model=nn.Linear(4, 1), train_data=data, loss=lambda m, b: {"loss": (m(b[0]) - b[1]).square().sum()}
    )
    return replace(task, **changes)


def train(config, build=build, loop=None):
    seed, Faults.step = trainer.Run.seed, 0

    def noting_the_step(run, step, index):
        Faults.step = step + 1
        seed(run, step, index)

    with patch.object(trainer.Run, "seed", noting_the_step):
        return (loop or trainer.train)(build, config)


def held_elements(run):
    """What this process really holds, read from the tensors and not from the trainer's own bookkeeping."""

    def local(tensor):
        return getattr(tensor, "_local_tensor", getattr(tensor, "ds_tensor", tensor)).numel()

    moments = (
        value for state in run._learners.optimizers[0].plain.state.values() for value in state.values() if value.ndim
    )
    return {"parameters": sum(map(local, run.task.model.parameters())), "optimizer": sum(map(local, moments))}


def train_each(words):
    finish = trainer.Run.finish

    def noting_memory(run, step):
        Path(f"{run.config.out}.held-{os.environ.get('RANK', 0)}").write_text(json.dumps(held_elements(run)))
        return finish(run, step)

    with patch.object(trainer.Run, "finish", noting_memory):
        for is_separator, group in itertools.groupby(words, lambda word: word == "THEN"):
            if not is_separator:
                train(parse(ToyConfig, list(group))[0])


if __name__ == "__main__":
    if method := os.environ.get("TOY_START_METHOD"):
        torch.multiprocessing.set_start_method(method)
    exit_after(lambda: train_each(sys.argv[1:]))
