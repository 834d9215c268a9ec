"""A validation set as this process's micro-batches."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from trainer.config import Config
from trainer.data.examples import Job, make_examples
from trainer.data.holdout import scored_indices
from trainer.data.indexed import Rows
from trainer.data.opening import Single
from trainer.data.placement import map_tensors, to_device
from trainer.data.records import Tally
from trainer.data.workers import Workers, worker_count
from trainer.parallel.ranks import Ranks
from trainer.task import Task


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

    def __init__(self, task: Task, data: Single, config: Config, ranks: Ranks, device: torch.device) -> None:
        self._data, self._config, self.ranks, self.device = data, config, ranks, device
        self._scored = scored_indices(len(data), config.val_rows) if isinstance(data, Rows) else np.arange(0)
        self._examples = make_examples(task, data, config, training=False)
        self._workers = Workers(self._examples, worker_count(self._examples, None, config, device), device)
        self.tally = Tally(config.skip_bad_rows)
        self._first: Any = None

    def first(self) -> Any:
        """The first micro-batch, the same on every process. It is a copy, since a loss may change its batch."""
        return to_device(map_tensors(self._first, torch.clone), self.device)

    def __iter__(self) -> Iterator[ValidationBatch]:
        """All processes get as many."""
        self.tally.hand_over()
        if isinstance(self._data, Rows) and self.ranks.is_main:
            self.tally.counts.update(self._data.counts)
        for loaded, number in self._workers.run(self._jobs()):
            self.tally.take_up(loaded.tally.counts, loaded.tally.causes)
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
            return (self._scored[start : start + size] for start in range(0, len(self._scored), size))
        # Every process reads every row of a stream, so only one of them counts what is skipped.
        tally = self.tally if self.ranks.is_main else Tally(self._config.skip_bad_rows, quiet=True)
        rows = itertools.islice(data.in_order(tally), most)
        return iter(lambda: list(itertools.islice(rows, size)), [])

    def close(self) -> None:
        self._workers.close()
