"""Streams over generated shards of 200 MB and 2 GB: memory, the time to resume, and rows a second."""

import itertools
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.measuring import Figures, interleaved, isolated, print_table, ratio, spread
from trainer import Task
from trainer.backends.ranks import Ranks
from trainer.data.batches import Batches
from trainer.report.speed import peak_memory
from trainer.sources.options import DataConfig
from trainer.sources.source import open_sources

ROW_BYTES, SHARD_ROWS, BATCH, CPU = 500, 100_000, 100, torch.device("cpu")


def _generate(folder: Path, ending: str, shards: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    for shard in range(shards):
        letters = np.random.default_rng(shard).integers(97, 123, SHARD_ROWS * ROW_BYTES, np.uint8).tobytes().decode()
        rows = [{"id": n, "text": letters[n * ROW_BYTES : (n + 1) * ROW_BYTES]} for n in range(SHARD_ROWS)]
        if ending == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), folder / f"{shard:03d}.parquet", row_group_size=10_000)
        else:
            (folder / f"{shard:03d}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _texts(rows: list[dict[str, Any]]) -> list[str]:
    return [row["text"] for row in rows]


def _open(folder: Path) -> Batches:
    config = DataConfig(data=str(folder), streaming=True, batch_size=BATCH)
    stream = open_sources(config, "json")[0].stream()
    task = Task(model=torch.nn.Identity(), train_data=stream, loss=lambda *_: {}, collate=_texts)
    return Batches(task, stream, config, Ranks(), CPU)


def _one_pass(folder: Path, rows: int) -> tuple[float, dict[str, Any]]:
    """The peak memory in MB, and the positions near both ends."""
    batches, steps, states = _open(folder), rows // BATCH, {}
    for step in range(1, steps + 1):
        next(batches)
        if step in (steps // 100, steps * 99 // 100):
            states["1%" if step < steps / 2 else "99%"] = batches.state_dict()
    return peak_memory(CPU) / 2**20, states


def _resume(folder: Path, state: dict[str, Any]) -> Figures:
    began, batches = time.perf_counter(), _open(folder)
    batches.load_state_dict(state)
    next(batches)
    return {"ms": 1000 * (time.perf_counter() - began)}


def _datasets_loader(folder: Path, ending: str, workers: int) -> Any:
    import datasets

    kind = {"jsonl": "json"}.get(ending, ending)
    stream = datasets.load_dataset(kind, data_files=f"{folder}/*", split="train", streaming=True)
    return DataLoader(stream.shuffle(seed=0, buffer_size=10_000), BATCH, num_workers=workers, collate_fn=_texts)


def _rate(open_batches: Callable[[], Any]) -> Figures:
    """From the first batch on, so that starting up does not count."""
    batches, rows = iter(open_batches()), 2 * SHARD_ROWS
    next(batches)
    began = time.perf_counter()
    for _ in itertools.islice(batches, rows // BATCH):
        pass
    return {"rate": rows / (time.perf_counter() - began)}


def _compare(folder: Path, ending: str, rows: int, rounds: int) -> list[str]:
    loaders = [partial(_datasets_loader, folder, ending, workers) for workers in (0, 2)]
    peer = max(loaders, key=lambda loader: isolated(partial(_rate, loader))["rate"])
    readers = {"ours": partial(_open, folder), "datasets": peer}
    rates = interleaved({name: partial(isolated, partial(_rate, way)) for name, way in readers.items()}, 2 * rounds)
    memory, states = isolated(partial(_one_pass, folder, rows))
    resumes = interleaved({at: partial(isolated, partial(_resume, folder, states[at])) for at in states}, 2 * rounds)
    figures = [spread(own, "ms") for own in resumes.values()] + [spread(own, "rate") for own in rates.values()]
    return [f"{memory:.0f}", *figures, f"{ratio(rates['ours'], rates['datasets'], 'rate'):.1f}"]


def measure(_data: Path, rounds: int) -> None:
    table = []
    for ending, shards in itertools.product(("parquet", "jsonl"), (4, 40)):
        with tempfile.TemporaryDirectory() as scratch:
            isolated(partial(_generate, folder := Path(scratch, "shards"), ending, shards))
            rows = shards * SHARD_ROWS
            table.append([f"{ending}, {rows * ROW_BYTES // 10**6:,} MB", *_compare(folder, ending, rows, rounds)])
    print_table(["", "peak MB", "ms to resume at 1%", "at 99%", "rows a second", "`datasets`", "ratio"], table)
