"""How long training stands still for a checkpoint of 100M parameters and their optimizer state."""

import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import fsspec
import torch
from torch import nn

import trainer
from benchmarks.measuring import Figures, free_port, interleaved, isolated, print_ratios


def _stalls(background: bool = True, layers: int = 25, url: str | None = None) -> Figures:
    stalls, save = [], trainer.Run.save

    def timed(run: trainer.Run, step: int) -> None:
        # In real training minutes pass before each save, so none waits for earlier background work.
        run._saver._checkpointer.wait()
        began = time.perf_counter()
        save(run, step)
        run._saver.save_if_requested()  # as the next `continues` would
        stalls.append(1000 * (time.perf_counter() - began))

    model = nn.Sequential(*(nn.Linear(2000, 2000, bias=False) for _ in range(layers)))
    task = trainer.Task(model=model, train_data=torch.randn(4, 2000), loss=lambda m, batch: {"loss": m(batch).sum()})
    config = trainer.Config(steps=4, batch_size=2, save_every=1, keep=1, background_save=background, checkpoints=url)
    with patch.object(trainer.Run, "save", timed):
        trainer.train(task, config)
    return {"first": stalls[0], "later": statistics.mean(stalls[1:3])}


def measure(_data: Path, rounds: int) -> None:
    contenders = {
        name: partial(isolated, partial(_stalls, name == "background")) for name in ("background", "blocking")
    }
    print_ratios(interleaved(contenders, rounds), "later", "ms of stall", 0, ("first", "at a process's first save"))


def _stalls_on_s3(port: int, layers: int) -> Figures:
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_EC2_METADATA_DISABLED": "true"}
    os.environ.update(keys, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}")
    (files := fsspec.filesystem("s3")).mkdir("benchmark")
    figures = _stalls(layers=layers, url="s3://benchmark/run")
    files.rm("benchmark", recursive=True)
    return figures


def on_a_store(_data: Path, rounds: int) -> None:
    """With 24M parameters, since the server is moto, on this machine."""
    port, layers = free_port(), 6
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            time.sleep(10)
            works = {"S3": partial(_stalls_on_s3, port, layers), "a local disk": partial(_stalls, layers=layers)}
            results = interleaved({name: partial(isolated, work) for name, work in works.items()}, rounds)
        finally:
            server.terminate()
    print_ratios(results, "later", "ms of stall", 1, ("first", "at a process's first save"))
