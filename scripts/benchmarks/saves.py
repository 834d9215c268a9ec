"""How long training stands still for a checkpoint of 100M parameters and their optimizer state."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fsspec
import torch
from torch import nn

import trainer
from benchmarks.measuring import Figures, free_port, interleaved, isolated, print_ratios
from trainer.catalog import recipe_part
from trainer.recipes.lm.config import LMConfig
from trainer.run.saving import Saver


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


def _on_s3(port: int, work: Callable[..., Figures]) -> Figures:
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_EC2_METADATA_DISABLED": "true"}
    os.environ.update(keys, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}")
    (files := fsspec.filesystem("s3")).mkdir("benchmark")
    figures = work(url="s3://benchmark/run")
    files.rm("benchmark", recursive=True)
    return figures


@contextmanager
def _s3_server() -> Iterator[int]:
    """moto, on this machine."""
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port := free_port())]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            time.sleep(10)
            yield port
        finally:
            server.terminate()


def on_a_store(_data: Path, rounds: int) -> None:
    """With 24M parameters, which moto can hold."""
    with _s3_server() as port:
        works = {"S3": partial(_on_s3, port, stalls := partial(_stalls, layers=6)), "a local disk": stalls}
        results = interleaved({name: partial(isolated, work) for name, work in works.items()}, rounds)
    print_ratios(results, "later", "ms of stall", 1, ("first", "at a process's first save"))


def _evaluating_often(data: Path, saves: bool, url: str | None = None) -> Figures:
    """The default `lm`, from its first step to its model."""
    restore, save, began = trainer.Run.restore, Saver.save_if_requested, []

    def timed(*given: Any) -> int:
        step = restore(*given)
        began.append(time.perf_counter())
        return step

    def only_at_the_end(saver: Saver, or_interim: bool = False, wait: bool = False) -> None:
        save(saver, or_interim=or_interim and saves, wait=wait)

    config = LMConfig(data=str(data / "tinyshakespeare.txt"), steps=120, eval_every=20, val_rows=32, checkpoints=url)
    with patch.object(trainer.Run, "restore", timed), patch.object(Saver, "save_if_requested", only_at_the_end):
        trainer.train(recipe_part("lm", "task").build, config)
    return {"seconds": time.perf_counter() - began[0]}


def before_evaluations(data: Path, rounds: int) -> None:
    with _s3_server() as port:
        for where in ("a local disk", "S3"):
            works = {f"on {where}": True, "with the last checkpoint only": False}
            runs = {name: partial(_evaluating_often, data, saves) for name, saves in works.items()}
            runs = {name: partial(_on_s3, port, run) if where == "S3" else run for name, run in runs.items()}
            results = interleaved({name: partial(isolated, run) for name, run in runs.items()}, rounds)
            print_ratios(results, "seconds", "seconds", 1)
