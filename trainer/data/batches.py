"""A task's data as this process's micro-batches. The order never depends on the processes or the workers."""

import itertools
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, IterableDataset

from trainer.backends.cpu import usable_cores
from trainer.backends.ranks import Ranks
from trainer.config import Config
from trainer.data.collate import map_tensors, to_device
from trainer.data.examples import Examples, Job, Loaded
from trainer.data.fingerprint import rows_fingerprint
from trainer.data.indexed import IndexedOrder, Rows, as_rows, hold_out
from trainer.data.sortedness import SortednessWatch
from trainer.data.stream import SKIPPED, Stream, StreamOrder, note_skipped, own_stream
from trainer.data.workers import Workers
from trainer.errors import InputError
from trainer.seeding import borrowed_globals, derive, seed_globals
from trainer.task import Task

Data = Rows | Stream


def open_data(task: Task) -> tuple[Data, dict[str, Data]]:
    """The training data, and the validation sets by name. A task's only set has the empty name."""
    train, given = as_data(task.train_data, "train_data"), task.val_data
    sets: dict[str, Data] = {}
    if isinstance(given, Mapping):
        if odd := [name for name in given if not isinstance(name, str) or not re.fullmatch(r"[^/:]+", name)]:
            raise InputError(f"the validation set {odd[0]!r} needs another name: a text without / or :")
        if sum(map(_is_holdout, given.values())) > 1:
            raise InputError('only one validation set can be "holdout". Give the others data of their own')
    for name, data in given.items() if isinstance(given, Mapping) else () if given is None else [("", given)]:
        if _is_holdout(data):
            train, sets[str(name)] = train.split() if isinstance(train, Stream) else hold_out(train)
        else:
            sets[str(name)] = as_data(data, f"val_data[{name!r}]" if name else "val_data")
    return train, sets


def _is_holdout(data: Any) -> bool:
    return isinstance(data, str) and data == "holdout"


def as_data(data: Any, name: str) -> Data:
    if isinstance(data, Stream):
        return data
    if isinstance(data, DataLoader):
        raise InputError(f"the task's {name} is a DataLoader, and the trainer makes its own. Give it loader.dataset")
    if isinstance(data, Mapping):
        raise InputError(f"the task's {name} is a mapping with the keys {list(data)[:8]}. Give it one split, or rows")
    iterable_only = isinstance(data, IterableDataset) or not (hasattr(data, "__len__"))
    if isinstance(data, str | Iterator) or (iterable_only and not hasattr(data, "__iter__")):
        raise InputError(
            f"the task's {name} is a {type(data).__name__}. Give a dataset, a list, or an iterable that can be read "
            "again for each epoch"
        )
    if iterable_only:
        return own_stream(data)
    if len(data) == 0:
        raise InputError(f"the task's {name} is empty")
    return as_rows(data)


def fingerprint(data: Data) -> str:
    if isinstance(data, Stream):
        return f"{data.fingerprint}, {data.holdout} the hold-out" if data.holdout else data.fingerprint
    return rows_fingerprint(data)


def _is_float64(model: torch.nn.Module) -> bool:
    """By most of its weights."""
    sizes = [(p.dtype in (torch.float64, torch.complex128), 1 if is_lazy(p) else p.numel()) for p in model.parameters()]
    return sum(size if is_double else -size for is_double, size in sizes) > 0


def make_examples(task: Task, data: Data, config: Config, training: bool) -> Examples:
    return Examples(
        rows=data if isinstance(data, Rows) else None,
        transform=task.transform if training else task.val_transform or task.transform,
        collate=task.collate,
        count=task.count,
        micro_batch_size=config.micro_batch_size or config.batch_size,
        seed=config.seed if training else 0,
        training=training,
        skip_bad=config.skip_bad_rows,
        float64=_is_float64(task.model),
    )


def training_jobs(
    task: Task, data: Data, config: Config, state: dict[str, Any] | None, rank: int = 0, processes: int = 1
) -> Iterator[tuple[Job, Any]]:
    """This process's share of each global batch from `state` on, with the position after that batch."""
    order: IndexedOrder | StreamOrder
    if config.balance and (isinstance(data, Stream) or task.label is None):
        raise InputError("--balance needs indexed data with classes (in your own Task, its `label`). Drop the flag")
    if isinstance(data, Stream):
        order = StreamOrder(data, config, None if task.label is None else SortednessWatch(task.label))
    else:
        labels = data.labels(task.label) if config.balance and task.label is not None else None
        order = IndexedOrder(len(data), config.seed, labels)
    share = config.batch_size // processes

    def jobs() -> Iterator[tuple[Job, Any]]:
        for items, position in order.batches(state, config.batch_size):
            first = position.examples - config.batch_size + rank * share
            spares = [*items, *position.spares] if config.skip_bad_rows and hasattr(position, "spares") else ()
            yield Job(items[rank * share : (rank + 1) * share], first, spares), position

    return jobs()


def _workers(examples: Examples, config: Config, device: torch.device) -> Workers:
    count = config.workers
    if count is None:
        # On a CPU the cores are busy with the model, and a worker would only take one from it.
        count = 0 if device.type == "cpu" or _lies_on_a_device(examples.rows) else min(4, usable_cores() - 1)
    elif count and device.type != "cpu" and _lies_on_a_device(examples.rows):
        raise InputError(f"the data is on the {device.type} device, which loader workers cannot use. Drop --workers")
    return Workers(examples, count, device.type == "cuda")


def _lies_on_a_device(rows: Rows | None) -> bool:
    on_cpu: list[bool] = []
    with borrowed_globals(), suppress(OSError, ValueError, InputError):  # a corrupt row is named when its turn comes
        map_tensors(rows and rows.row(0), lambda tensor: on_cpu.append(tensor.is_cpu))
    return not all(on_cpu)


class Batches:
    """`next` gives this process's (index in the global batch, micro-batch) pairs, and the global batch's count."""

    def __init__(self, task: Task, data: Data, config: Config, ranks: Ranks, device: torch.device) -> None:
        self._task, self._data, self._config, self._ranks, self._device = task, data, config, ranks, device
        examples = make_examples(task, data, config, training=True)
        self._workers, self._reseeds = _workers(examples, config, device), examples.uses_globals
        self._loaded: Iterator[tuple[Loaded, Any]] | None = None
        self._start: dict[str, Any] | None = None
        self._position: Any = None
        self._replaced: Counter[str] = Counter()
        self.seconds_waited = 0.0

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> tuple[Iterator[tuple[int, Any]], int]:
        began, ranks = time.perf_counter(), self._ranks
        if self._loaded is None:
            jobs = training_jobs(self._task, self._data, self._config, self._start, ranks.rank, ranks.size)
            self._loaded = self._workers.run(jobs)
        loaded, self._position = next(self._loaded)
        if self._reseeds:  # or what the loop draws next would depend on whether workers did the loading
            seed_globals(derive(self._config.seed, "batch", self._position.examples))
        self.seconds_waited += time.perf_counter() - began
        for cause in loaded.skipped:
            note_skipped(cause, self._replaced)
        count = self._config.batch_size
        if self._task.count is not None or self._config.skip_bad_rows:
            count, skipped = map(int, ranks.sum(sum(loaded.counts), len(loaded.skipped)))
            self._replaced[SKIPPED] += skipped - len(loaded.skipped)
        placed = (to_device(batch, self._device) for batch in loaded.batches)
        return enumerate(placed, ranks.rank * len(loaded.batches)), count

    def counts(self) -> Counter[str]:
        """Rows skipped, dropped or cut so far."""
        prepared = self._data.counts if isinstance(self._data, Rows) else getattr(self._position, "counts", {})
        return self._replaced + Counter(prepared)

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position.state() if self._position else self._start, "replaced": dict(self._replaced)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start, self._replaced = state["position"], Counter(state["replaced"])

    def close(self) -> None:
        self._workers.close()
        self._loaded = None


class ValidationBatch(NamedTuple):
    data: Any
    number: int
    examples: int
    """0 for a batch that is only there to keep step with the other processes."""
    targets: int


class ValidationBatches:
    """Each example once. Micro-batches are dealt out in turn, so they are the same for any number of processes.

    Read them inside `evaluation_mode`, which gives the global generators their state back.
    """

    def __init__(self, task: Task, data: Data, config: Config, ranks: Ranks, device: torch.device) -> None:
        self._data, self._config, self.ranks, self.device = data, config, ranks, device
        self._examples = make_examples(task, data, config, training=False)
        self._workers = _workers(self._examples, config, device)
        self.counts: Counter[str] = Counter()
        self._first: Any = None

    def first(self) -> Any:
        """The first micro-batch, the same on every process. It is a copy, since a loss may change its batch."""
        return to_device(map_tensors(self._first, torch.clone), self.device)

    def __iter__(self) -> Iterator[ValidationBatch]:
        """All processes get as many."""
        self.counts.clear()
        if isinstance(self._data, Rows) and self.ranks.is_main:
            self.counts.update(self._data.counts)
        for loaded, number in self._workers.run(self._jobs()):
            for cause in loaded.skipped:
                note_skipped(cause, self.counts)
            if loaded.batches:
                yield ValidationBatch(
                    to_device(loaded.batches[0], self.device), number, loaded.sizes[0], loaded.counts[0]
                )
            elif self._first is not None:
                yield ValidationBatch(self.first(), 0, 0, 0)

    def _jobs(self) -> Iterator[tuple[Job, int]]:
        size, ranks = self._examples.micro_batch_size, self.ranks
        chunks = self._chunks(size)
        for turn in itertools.count():
            if not (dealt := list(itertools.islice(chunks, ranks.size))):
                return
            for index, chunk in enumerate(dealt):
                if self._first is None:
                    loaded = self._examples[Job(chunk, (turn * ranks.size + index) * size)]
                    self._first = loaded.batches[0] if loaded.batches else None
            number = turn * ranks.size + ranks.rank
            yield Job(dealt[ranks.rank] if ranks.rank < len(dealt) else [], number * size), number

    def _chunks(self, size: int) -> Iterator[Any]:
        data, most = self._data, self._config.val_rows
        if isinstance(data, Rows):
            end = min(len(data), most or len(data))
            return (np.arange(start, min(start + size, end)) for start in range(0, end, size))
        # Every process reads every row of a stream, so only one of them counts what is skipped.
        counts = self.counts if self.ranks.is_main else Counter()
        rows = itertools.islice(data.in_order(self._config.skip_bad_rows, counts), most)
        return iter(lambda: list(itertools.islice(rows, size)), [])

    def close(self) -> None:
        self._workers.close()
