"""Streams over generated shards of 200 MB and 2 GB: memory, the time to resume, and rows a second."""

import itertools
import json
import tempfile
import time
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


def _one_pass(folder: Path, rows: int) -> dict[str, Any]:
    began, batches, steps, states = time.perf_counter(), _open(folder), rows // BATCH, {}
    for step in range(1, steps + 1):
        next(batches)
        if step in (steps // 100, steps * 99 // 100):
            states["1%" if step < steps / 2 else "99%"] = batches.state_dict()
    return {"rate": rows / (time.perf_counter() - began), "memory": peak_memory(CPU) / 2**20, "states": states}


def _resume(folder: Path, state: dict[str, Any]) -> Figures:
    began, batches = time.perf_counter(), _open(folder)
    batches.load_state_dict(state)
    next(batches)
    return {"ms": 1000 * (time.perf_counter() - began)}


def _datasets_rate(folder: Path, ending: str, workers: int) -> Figures:
    import datasets

    kind, began, rows = {"jsonl": "json"}.get(ending, ending), time.perf_counter(), 2 * SHARD_ROWS
    stream = datasets.load_dataset(kind, data_files=f"{folder}/*", split="train", streaming=True)
    loader = DataLoader(stream.shuffle(seed=0, buffer_size=10_000), BATCH, num_workers=workers, collate_fn=_texts)
    for _ in itertools.islice(loader, rows // BATCH):
        pass
    return {"rate": rows / (time.perf_counter() - began)}


def measure(_data: Path, rounds: int) -> None:
    table = []
    for ending, shards in itertools.product(("parquet", "jsonl"), (4, 40)):
        with tempfile.TemporaryDirectory() as scratch:
            isolated(partial(_generate, folder := Path(scratch, "shards"), ending, shards))
            trials = {n: isolated(partial(_datasets_rate, folder, ending, n))["rate"] for n in (0, 2)}
            peer = partial(_datasets_rate, folder, ending, max(trials, key=lambda workers: trials[workers]))
            whole = partial(_one_pass, folder, shards * SHARD_ROWS)
            passes = interleaved({"ours": partial(isolated, whole), "datasets": partial(isolated, peer)}, rounds)
            states: Any = passes["ours"][0]["states"]
            resumes = interleaved(
                {at: partial(isolated, partial(_resume, folder, states[at])) for at in states}, rounds
            )
        faster = ratio(passes["ours"], passes["datasets"], "rate")
        row = [f"{ending}, {shards * SHARD_ROWS * ROW_BYTES // 10**6:,} MB", spread(passes["ours"], "memory")]
        row += [spread(resumes[at], "ms") for at in ("1%", "99%")]
        table.append([*row, spread(passes["ours"], "rate"), spread(passes["datasets"], "rate"), f"{faster:.1f}"])
    print_table(["", "peak MB", "ms to resume at 1%", "at 99%", "rows a second", "`datasets`", "ratio"], table)
