"""What each trainer ends with after `kill -9` and the same command again, against its own uninterrupted run."""

import os
import signal
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

import trainer
from benchmarks import workloads
from benchmarks.measuring import isolated, print_table
from benchmarks.peers import PEERS

# Ten steps an epoch, so the newest checkpoint, of step 14, is inside the second.
ROWS, STEPS, SAVE_EVERY, KILL_AT = 320, 30, 7, 18
CASES = {
    "dropout": (False, False),
    "dropout, and augmentation in 2 workers": (True, False),
    "dropout, and the newest checkpoint cut short": (False, True),
}


class Noisy(Dataset[Any]):
    def __init__(self, data: Any) -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        inputs, label = self.data[index]
        return inputs + 0.1 * torch.randn(inputs.shape), label


def _train(name: str, out: Path, augmented: bool, kill_at: int | None) -> np.ndarray:
    work, calls = workloads.mlp(out, ROWS, dropout=0.1), iter(range(1, 10**6))
    out.mkdir(exist_ok=True)
    os.setpgrp()

    def loss(model: Any, batch: Any) -> Any:
        if next(calls) == kill_at:
            os.killpg(0, signal.SIGKILL)  # this process and its loader workers
        return workloads.mean_loss(model, batch)

    data, workers = Noisy(work.data) if augmented else work.data, 2 * augmented
    if name == "ours":
        task = trainer.Task(model=work.model, train_data=data, loss=lambda m, b: {"loss": loss(m, b) * len(b[0])})
        config = trainer.Config(out=out, steps=STEPS, save_every=SAVE_EVERY, workers=workers, deterministic=True)
        trainer.train(task, replace(config, background_save=False))  # so that all die with the same checkpoints
    else:
        PEERS[name](replace(work, data=data, loss=loss, steps=STEPS, save_every=SAVE_EVERY, out=out), workers)
    return torch.cat([parameter.detach().flatten().cpu() for parameter in work.model.parameters()]).numpy()


def _outcome(name: str, augmented: bool, damaged: bool) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        reference = isolated(partial(_train, name, Path(scratch, "reference"), augmented, None))
        out = Path(scratch, "killed")
        isolated(partial(_train, name, out, augmented, KILL_AT))
        if damaged:
            newest = [path for path in out.rglob("*") if path.is_file() and "14" in str(path.relative_to(out))]
            newest = [path for path in newest if "tfevents" not in path.name]
            largest = max(newest, key=lambda path: path.stat().st_size)
            os.truncate(largest, largest.stat().st_size // 2)
        try:
            gap = np.abs(isolated(partial(_train, name, out, augmented, None)) - reference).max()
        except RuntimeError:
            return "crashes"
    return "identical" if gap == 0 else f"differs by {gap:.0e}"


def compare(_data: Path, _rounds: int) -> None:
    rows = [[name, *(_outcome(name, *case) for case in CASES.values())] for name in ("ours", *PEERS)]
    print_table(["final weights", *CASES], rows)
