"""Streams over generated shards: sharing a user's map, resuming, rows a second, memory, start-up, and 512 ranks."""

import itertools
import json
import multiprocessing
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import trainer
from benchmarks.measuring import Figures, Isolated, interleaved, isolated, median, print_table, ratio, spread
from trainer.data.batches import Batches
from trainer.data.opening import fingerprints, open_data
from trainer.devices.device import peak_memory
from trainer.parallel.ranks import Ranks

ROW_BYTES, SHARD_ROWS, BATCH, CPU = 500, 100_000, 96, torch.device("cpu")
Pipeline = Callable[[], Any]


def _generate(folder: Path, ending: str, shards: int, rows: int, row_groups: int, uneven: bool) -> None:
    for shard in range(shards):
        draw = np.random.default_rng(shard)
        count = int(rows * draw.uniform(0.5, 1.5)) if uneven else rows
        letters = draw.integers(97, 123, count * ROW_BYTES, np.uint8).tobytes().decode()
        table = [{"id": n, "text": letters[n * ROW_BYTES : (n + 1) * ROW_BYTES]} for n in range(count)]
        if ending == "parquet":
            pq.write_table(pa.Table.from_pylist(table), folder / f"{shard:04d}.parquet", count // row_groups)
        else:
            (folder / f"{shard:04d}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table))


@contextmanager
def _shards(ending: str, shards: int, rows: int, row_groups: int = 10, uneven: bool = False) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        isolated(partial(_generate, Path(scratch), ending, shards, rows, row_groups, uneven))
        yield Path(scratch)


def _lines_in(folder: Path) -> int:
    return sum(path.read_bytes().count(b"\n") for path in folder.iterdir())


def _texts(rows: list[dict[str, Any]]) -> list[str]:
    return [row["text"] for row in rows]


def _loaded(folder: Path) -> Any:
    kind = "parquet" if any(folder.glob("*.parquet")) else "json"
    return datasets.load_dataset(kind, data_files=f"{folder}/*", split="train", streaming=True)


class _Costly:
    """A map that keeps a core busy for 1 ms a row, and counts its calls in all workers."""

    def __init__(self) -> None:
        self.calls = multiprocessing.Value("q", 0)

    def __call__(self, row: Any) -> Any:
        end = time.thread_time() + 1e-3
        with self.calls.get_lock():
            self.calls.value += 1
        while time.thread_time() < end:
            pass
        return row


def _batches(data: Any, ranks: Ranks | None = None, state: Any = None, **settings: Any) -> Batches:
    """All that a run does for its data, the fingerprint included."""
    task = trainer.Task(model=torch.nn.Identity(), train_data=data, loss=lambda *_: {}, collate=_texts)
    (train, val), ranks = open_data(task), ranks or Ranks()
    ranks.on_main(lambda: fingerprints(train, val))
    batches = Batches(task, train, replace(trainer.Config(batch_size=BATCH), **settings), ranks, CPU)
    if state:
        batches.load_state_dict(state)
    return batches


def _mapped_epoch(folder: Path, workers: int, rank: int, ranks: int, port: int, _channel: Any) -> tuple[float, int]:
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=ranks)
    steps, data, channel = _lines_in(folder) // BATCH, _loaded(folder).shuffle(seed=0).map(costly := _Costly()), Ranks()
    began = time.perf_counter()
    with closing(_batches(data, channel, steps=steps, workers=workers)) as batches:
        for _ in itertools.islice(batches, steps):
            channel.sum(0)  # as a step's gradients keep the ranks in step
        return time.perf_counter() - began, costly.calls.value


def _shared_map(folder: Path, ranks: int, workers: int) -> Figures:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        works = (partial(_mapped_epoch, folder, workers, rank, ranks, port) for rank in range(ranks))
        seconds, calls = zip(*(p.answer() for p in [stack.enter_context(Isolated(w)) for w in works]), strict=True)
    rows = _lines_in(folder) // BATCH * BATCH
    return {"rate": rows / max(seconds), "times": sum(calls) / rows}


def _sharing(rounds: int) -> None:
    ways = {"one reader": (1, 0), "2 ranks": (2, 0), "2 workers": (1, 2)}
    with _shards("jsonl", 50, 1000, uneven=True) as folder:
        results = interleaved({name: partial(_shared_map, folder, *way) for name, way in ways.items()}, rounds)
    table = [
        [name, f"{median(own, 'times'):.2f}", spread(own, "rate"), f"{ratio(own, results['one reader'], 'rate'):.2f}"]
        for name, own in results.items()
    ]
    print_table(["a map of 1 ms a row", "maps a row", "rows a second", "÷ one reader"], table)


def _users_stream(folder: Path) -> Any:
    return _loaded(folder).shuffle(seed=0).map(lambda row: {"text": row["text"].upper()})


def _one_pass(pipeline: Pipeline, rows: int) -> tuple[float, dict[str, Any]]:
    """The peak memory in MB, and the positions near both ends."""
    batches, steps, states = _batches(pipeline(), steps=rows // BATCH), rows // BATCH, {}
    for step in range(1, steps + 1):
        next(batches)
        if step in (steps // 100, steps * 99 // 100):
            states["1%" if step < steps / 2 else "99%"] = batches.state_dict()
    return peak_memory(CPU) / 2**20, states


def _first_batch(pipeline: Pipeline, state: Any = None) -> Figures:
    began = time.perf_counter()
    next(_batches(pipeline(), state=state))
    return {"ms": 1000 * (time.perf_counter() - began)}


def _resuming(rounds: int) -> None:
    table = []
    for ending in ("jsonl", "parquet"):
        with _shards(ending, 200, 2500) as folder:
            _, states = isolated(partial(_one_pass, pipeline := partial(_users_stream, folder), 200 * 2500))
            ways: Any = {at: partial(isolated, partial(_first_batch, pipeline, states[at])) for at in states}
            times = interleaved(ways, 2 * rounds)
        table.append(
            [ending, *(spread(own, "ms") for own in times.values()), f"{ratio(times['99%'], times['1%'], 'ms'):.2f}"]
        )
    print_table(["a user's 200 shards", "ms to resume at 1%", "at 99%", "ratio"], table)


def _ours(folder: Path) -> Iterator[int]:
    return (count for _, count in _batches(trainer.source(folder), steps=10**6))


def _shuffled_loader(folder: Path, workers: int) -> Iterator[int]:
    stream = _loaded(folder).shuffle(seed=0, buffer_size=10_000)
    return map(len, DataLoader(stream, BATCH, num_workers=workers, collate_fn=_texts))


def _arrow_blocks(folder: Path) -> Iterator[int]:
    return map(len, _loaded(folder).with_format("arrow").iter(1000))


def _rate(open_sizes: Callable[[], Iterator[int]]) -> Figures:
    """From the first batch on, so that starting up does not count."""
    sizes = open_sizes()
    next(sizes)
    began, rows = time.perf_counter(), 0
    while rows < 3 * SHARD_ROWS:
        rows += next(sizes)
    return {"rate": rows / (time.perf_counter() - began)}


def _rates_and_memory(folder: Path, rows: int, rounds: int) -> list[str]:
    loaders = [partial(_shuffled_loader, folder, workers) for workers in (0, 2)]
    peer = max(loaders, key=lambda loader: isolated(partial(_rate, loader))["rate"])
    ways: Any = {"ours": partial(_ours, folder), "shuffled": peer, "arrow": partial(_arrow_blocks, folder)}
    rates = interleaved({name: partial(isolated, partial(_rate, way)) for name, way in ways.items()}, rounds)
    memory, _ = isolated(partial(_one_pass, partial(trainer.source, folder), rows))
    ratios = [f"{ratio(rates['ours'], rates[name], 'rate'):.2f}" for name in ("shuffled", "arrow")]
    return [f"{memory:.0f}", *(spread(own, "rate") for own in rates.values()), *ratios]


def _reading(rounds: int) -> None:
    table = []
    for ending, shards in itertools.product(("parquet", "jsonl"), (4, 40)):
        with _shards(ending, shards, SHARD_ROWS) as folder:
            rows = shards * SHARD_ROWS
            table.append([f"{ending}, {rows * ROW_BYTES // 10**6:,} MB", *_rates_and_memory(folder, rows, rounds)])
    header = ["`trainer.source`", "peak MB", "rows a second", "shuffled `datasets`", "Arrow blocks"]
    print_table([*header, "÷ shuffled", "÷ Arrow"], table)


def _start_and_memory(pipeline: Pipeline) -> Figures:
    return _first_batch(pipeline) | {"MB": peak_memory(CPU) / 2**20}


def _starting(rounds: int) -> None:
    table = []
    cases = [("jsonl", 200, 1), ("jsonl", 2000, 1), ("parquet", 4, 200), ("parquet", 4, 2000)]
    for ending, shards, groups in cases:
        with _shards(ending, shards, 100 * groups, groups) as folder:
            ways = {"ours": partial(trainer.source, folder), "theirs": partial(_users_stream, folder)}
            results = interleaved(
                {n: partial(isolated, partial(_start_and_memory, w)) for n, w in ways.items()}, rounds
            )
        name = f"{shards:,} files" if groups == 1 else f"{shards * groups:,} row groups"
        table.append([name, *(f"{median(own, key):,.0f}" for own in results.values() for key in ("ms", "MB"))])
    print_table(["to the first batch", "`trainer.source`, ms", "peak MB", "`load_dataset`, ms", "peak MB"], table)


class _OneOfMany(Ranks):
    """One rank of a job that is not there. It is told what the lanes published when one process read them all."""

    def __init__(self, rank: int, size: int, published: dict[int, list[Any]]) -> None:
        super().__init__(alone=True)
        self.rank, self.size, self.is_main, self.published = rank, size, rank == 0, published
        self._rounds = itertools.count()

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def on_main(self, work: Callable[[], Any]) -> Any:
        return ("", False)  # the trial of a stream with no code of the user's

    def each(self, work: Callable[[], Any]) -> list[Any]:
        return [self.published.setdefault(next(self._rounds), work())]


def _bytes_by_rank_count(folder: Path, lanes: int) -> list[str]:
    """Four windows of 256 rows a lane end in the same steps, so every rank count publishes at the same places."""
    published: dict[int, list[Any]] = {}
    settings: Any = {"batch_size": 512, "lanes": lanes, "shuffle_window": 256 * lanes, "steps": 2 * lanes}
    data, cells = trainer.source(folder), []
    for ranks in (1, 8, 64, 512):
        most = 0
        for rank in {0, ranks // 3, ranks - 1}:
            before = psutil.Process().io_counters().read_chars
            with closing(_batches(data, _OneOfMany(rank, ranks, published), **settings)) as batches:
                for _ in itertools.islice(batches, settings["steps"]):
                    pass
            most = max(most, psutil.Process().io_counters().read_chars - before)
        cells.append(f"{most / 1e6:.2f}")
    return cells


def _many_ranks() -> None:
    with _shards("jsonl", 512, 1024) as folder:
        table = [[f"--lanes {n}", *isolated(partial(_bytes_by_rank_count, folder, n))] for n in (16, 64, 512)]
    print_table(["MB that a rank reads", "1 rank", "8", "64", "512"], table)


def measure(_data: Path, rounds: int) -> None:
    for part in (_sharing, _resuming, _reading, _starting):
        part(rounds)
        print()
    _many_ranks()
