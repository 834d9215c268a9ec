"""The training data as this process's micro-batches."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from trainer.config import Config
from trainer.data.examples import Job, Loaded, SeededTransform, make_examples
from trainer.data.fingerprint import digest
from trainer.data.opening import Data
from trainer.data.orders import Position, counts_at, progress_at, training_jobs
from trainer.data.placement import map_tensors, to_device
from trainer.data.readers import Readers
from trainer.data.records import SKIPPED, Tally
from trainer.data.workers import Workers, worker_count
from trainer.errors import InputError
from trainer.messages import say
from trainer.parallel.ranks import Ranks
from trainer.seeding import derive, seed_globals
from trainer.task import Task

_TRIED_ROWS = 16
FILLER = -1
"""In place of the count of a micro-batch that is only there to keep step with the other processes."""


class Batches:
    """`next` gives this process's (index in the global batch, micro-batch) pairs, and the global batch's count."""

    def __init__(self, task: Task, data: Data, config: Config, ranks: Ranks, device: torch.device) -> None:
        self._task, self._data, self._config, self._ranks, self._device = task, data, config, ranks, device
        self._examples = examples = make_examples(task, data, config, training=True)
        # Processes talk while they cut batches, so all must cut as far ahead of the loop.
        count = min(ranks.gather(worker_count(examples, data, config, device)))
        self._workers, self._reseeds = Workers(examples, count, device), examples.uses_globals
        self._readers = Readers(count, device)
        self._loaded: Iterator[tuple[Loaded, Position]] | None = None
        self._jobs: Iterator[tuple[Job, Position]] | None = None
        self._next_job: list[tuple[Job, Position]] = []
        self._next_batch: tuple[Loaded, Position] | None = None
        self._position: Position | None = None
        self._replaced = Tally(config.skip_bad_rows)
        self._handed_out: list[tuple[Any, int]] = []
        self._fillers: list[Any] = []
        """This step's, which the task's loss has not been given yet."""
        self.seconds_waited = 0.0

    def move_to_the_device(self) -> None:
        """Before the first batch, where the transform offers it. The batches stay the same to the bit."""
        plain, transform = self._examples, self._task.transform
        if plain.rows is None or plain.collate or self._config.workers or not isinstance(transform, SeededTransform):
            return
        if (whole_batches := transform.for_whole_batches(plain.rows, self._device)) is None:
            return
        fast, job = replace(plain, whole_batches=whole_batches), Job(np.arange(_TRIED_ROWS) % len(plain.rows), 0)
        found, expected = (digest(map_tensors(way[job].batches, torch.Tensor.cpu)) for way in (fast, plain))
        if found != expected:
            say("this run goes without its data on the device: it gives other batches")
            return
        self._examples, self._workers = fast, Workers(fast, 0, self._device)

    def split_into(self, micro_batch_size: int) -> None:
        """Before the first batch."""
        self._examples.micro_batch_size = micro_batch_size

    def __iter__(self) -> "Batches":
        return self

    def wait_for_the_next(self) -> None:
        """For a stream's rows and the workers' batch, without moving the position.

        What this process would do itself is left for `next`, since the loop may change the transform before that.
        """
        began = time.perf_counter()
        if self._workers.count:
            self._next_batch = self._next_batch or next(self._batches())
        elif not self._next_job:
            self._next_job.append(next(self._all_jobs()))
        self.seconds_waited += time.perf_counter() - began

    def __next__(self) -> tuple[Iterator[tuple[int, Any]], int]:
        began, ranks = time.perf_counter(), self._ranks
        (loaded, self._position), self._next_batch = self._next_batch or next(self._batches()), None
        if self._reseeds:  # or what the loop draws next would depend on whether workers did the loading
            seed_globals(derive(self._config.seed, "batch", self._position["examples"]))
        self.seconds_waited += time.perf_counter() - began
        count, skipped = self._config.batch_size, 0
        if self._task.count is not None or self._config.skip_bad_rows or self._config.batch_tokens:
            count, skipped = map(int, ranks.sum(sum(loaded.counts), loaded.tally.counts[SKIPPED]))
        if skipped:
            self._replaced.take_up({SKIPPED: skipped}, loaded.tally.causes)
        self._handed_out, self._fillers = [], []
        placed = map(self._hand_out, loaded.batches, loaded.counts, loaded.sizes)
        return enumerate(placed, ranks.rank * len(loaded.batches)), count

    def _hand_out(self, batch: Any, count: int, size: int) -> Any:
        self._handed_out = [entry for entry in self._handed_out if entry[1] <= 0]
        self._handed_out.append((placed := to_device(batch, self._device), count if size else FILLER))
        self._fillers += [placed] * (size == 0)
        return placed

    def count_of(self, batch: Any) -> int | None:
        """Of the last micro-batch, and of this step's without targets. To know all would keep them on the device."""
        self._fillers = [filler for filler in self._fillers if filler is not batch]
        return next((count for known, count in self._handed_out if known is batch), None)

    def refuse_counted_fillers(self) -> None:
        if self._fillers:
            raise InputError(
                "this step has fewer examples than micro-batches, and the loop does not give its batches to task.loss, "
                "which leaves out the fillers. Raise --batch-tokens, or lower --grad-accum or the number of processes"
            )

    @property
    def examples_drawn(self) -> int:
        return int(self._position["examples"]) if self._position else 0

    def _all_jobs(self) -> Iterator[tuple[Job, Position]]:
        if self._jobs is None:
            self._jobs = training_jobs(self._task, self._data, self._config, self._position, self._ranks, self._readers)
        return self._jobs

    def _batches(self) -> Iterator[tuple[Loaded, Position]]:
        self._loaded = self._loaded or self._load()
        return self._loaded

    def _load(self) -> Iterator[tuple[Loaded, Position]]:
        config = self._config
        done = (self._position or {}).get("batches", self.examples_drawn // config.batch_size)
        rest = self._all_jobs()
        jobs = iter(lambda: self._next_job.pop() if self._next_job else next(rest), None)
        # The workers stop at the run's last batch, unless the loop asks for more: one more could cost a whole window.
        if (planned := (config.steps or 0) - done) > 0:
            yield from self._workers.run(itertools.islice(jobs, planned))
        yield from self._workers.run(jobs)

    def counts(self) -> Counter[str]:
        """Rows skipped, dropped or cut so far."""
        return self._replaced.counts + counts_at(self._position, self._data)

    def figures(self) -> dict[str, float]:
        return dict(self.counts()) | progress_at(self._position, self._data)

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position, "replaced": dict(self._replaced.counts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position, self._replaced.counts = state["position"], Counter(state["replaced"])

    def close(self) -> None:
        self._workers.close()
        self._readers.close()
        self._loaded = self._jobs = self._next_batch = None
        self._handed_out = []
