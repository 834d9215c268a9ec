"""`lm` on token shards: the start, the memory and the feed, for 1 GB and for 10 GB."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import trainer
from benchmarks.measuring import Figures, interleaved, isolated, print_table, spread
from trainer.recipes.lm import task as lm
from trainer.recipes.lm.config import LMConfig

# As in llm.c's FineWeb: 100M tokens of 16 bits.
_SHARD_TOKENS = 10**8


def _own_memory() -> float:
    """Without the pages of mapped files, which are the system's cache."""
    memory = psutil.Process().memory_info()
    return float(memory.rss - getattr(memory, "shared", 0)) / 2**20


def _evict(folder: str) -> None:
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _feed(folder: str, pattern: str, is_cold: bool) -> Figures:
    files = f"{folder}/{pattern}"
    if is_cold:
        _evict(folder)
    else:
        for path in Path(folder).glob(pattern):
            path.read_bytes()
    config = LMConfig(data=files, tokenizer="byte", context=1024, batch_size=512, layers=1, workers=0, compile=False)
    began = time.perf_counter()
    accelerator = trainer.make_accelerator(config)
    with trainer.Run(accelerator, lm.build, config) as run:
        run.restore(*accelerator.prepare(run.task.model, trainer.make_optimizer(run.task, run.config)))
        list(next(run.batches)[0])
        start, began, tokens = time.perf_counter() - began, time.perf_counter(), 0
        while tokens < 10**8:
            micro_batches, count = next(run.batches)
            tokens += count if list(micro_batches) else 0
        return {"start": start, "rate": tokens / (time.perf_counter() - began) / 1e6, "memory": _own_memory()}


def shards(_data: Path, rounds: int) -> None:
    tokens = np.random.RandomState(0).randint(0, 257, _SHARD_TOKENS, np.uint16)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(50):
            np.roll(tokens, number).tofile(f"{folder}/train_{number:02}.bin")
        ways = {
            f"{size}, {where}": partial(isolated, partial(_feed, folder, pattern, where == "from the disk"))
            for where in ("cached", "from the disk")
            for size, pattern in (("1 GB", "train_0[0-4].bin"), ("10 GB", "*.bin"))
        }
        results = interleaved(ways, rounds)
    print_table(
        ["shards", "seconds to the first batch", "MB", "million tokens a second"],
        [[name, spread(own, "start", 2), spread(own, "memory"), spread(own, "rate")] for name, own in results.items()],
    )
