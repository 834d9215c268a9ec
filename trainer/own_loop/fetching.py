"""Makes a DataLoader's batches as torch does, and reports with each what it takes to go on from there.

This is the part that runs in the workers. torchdata's StatefulDataLoader has no use here: it restores neither the
workers' generators nor a shuffle buffer, and would replace the script's loader.
"""

import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from trainer import tree
from trainer.data.workers import start_worker
from trainer.errors import InputError
from trainer.own_loop.generators import Generators, is_same

Place = dict[str, Any]
"""A worker's `generators`; for a stream also its `state`, the `batches` made, and the generators `at_first`."""


@dataclass
class Job:
    number: int
    """Workers take the jobs in turn."""
    indices: Any = None
    place: Place | None = None
    """With a worker's first job of an epoch: where it goes on."""
    is_idle: bool = False
    """It only moves the turn to the next worker."""


@dataclass
class Report:
    number: int
    indices: Any = None
    has_a_batch: bool = False
    place: Place = field(default_factory=dict)
    """The entries that have changed."""


def is_of_datasets(dataset: Any) -> bool:
    # Importing `datasets` takes a second, and an object of it cannot exist before it is imported.
    return "datasets" in sys.modules and isinstance(dataset, sys.modules["datasets"].IterableDataset)


class Fetcher:
    """To a DataLoader this is a dataset whose keys are jobs."""

    def __init__(self, loader: Any) -> None:
        self.dataset, self._collate, self._own_start = loader.dataset, loader.collate_fn, loader.worker_init_fn
        self._batch_size, self._drops_last = loader.batch_size, loader.drop_last
        self._is_batched, self.is_stream = loader.batch_sampler is not None, isinstance(self.dataset, IterableDataset)
        self.generators: Generators

    def start_worker(self, parent: int, index: int) -> None:
        start_worker(parent)
        object.__setattr__(get_worker_info(), "dataset", self.dataset)  # the script's own functions look there
        if self._own_start is not None:
            self._own_start(index)

    def __getitem__(self, job: Job) -> list[Any]:
        """torch pins the tensors of a list, and passes over the report."""
        report = Report(job.number, job.indices)
        if job.is_idle:
            return [None, report]
        if job.place is not None:
            self.generators = Generators(self.dataset, self._collate)
            report.place = self._open_the_stream(job.place) if self.is_stream else {}
            if "generators" in job.place:
                self.generators.set(job.place["generators"])
        examples = self._next_rows() if self.is_stream else self._indexed(job.indices)
        if self.is_stream and not examples:
            return [None, report]
        batch, report.has_a_batch = self._collated(examples), True
        if self.is_stream or get_worker_info():  # else they are the loop's, and saved as that leaves them
            report.place["generators"] = self.generators.get()
        if self.is_stream:
            report.place |= {"batches": self._batches, "state": self._state(), "has_drawn": self._has_drawn}
        return [batch, report]

    def _indexed(self, indices: Any) -> Any:
        if not self._is_batched:
            return [self.dataset[indices]]
        together = getattr(self.dataset, "__getitems__", None)
        return together(indices) if together else [self.dataset[index] for index in indices]

    def _collated(self, examples: Any) -> Any:
        return self._collate(examples if self._is_batched else examples[0])

    def _open_the_stream(self, place: Place) -> Place:
        stream, self._repeats_own_code = self.dataset, False
        if is_of_datasets(stream):
            from trainer.own_loop.streams import repeats_own_code, resumable

            stream, self._repeats_own_code = resumable(stream), repeats_own_code(stream)
        self._state_of: Callable[[], Any] | None = stream.state_dict if _has_a_usable_state(stream) else None
        self._batches, self._has_drawn = 0, False
        if place.get("state") is not None:
            stream.load_state_dict(copy.deepcopy(place["state"]))
            self._rows: Iterator[Any] = iter(stream)
            self._batches, self._has_drawn = place["batches"], place["has_drawn"]
            return {}
        self.generators.set(at_first := place.get("at_first") or place.get("generators") or self.generators.get())
        self._rows = iter(stream)
        for _ in range(place.get("batches", 0)):
            # The collate function may draw between the stream's own draws.
            if (rows := self._next_rows()) and place.get("has_drawn"):
                self._collated(rows)
        return {"at_first": at_first}

    def _next_rows(self) -> list[Any]:
        before = None if self._has_drawn else self.generators.get()
        rows = list(itertools.islice(self._rows, self._batch_size or 1))
        self._has_drawn = before is None or not is_same(before, self.generators.get())
        self._batches += 1
        return [] if self._drops_last and len(rows) < (self._batch_size or 1) else rows

    def _state(self) -> Any:
        """None where the place can only be reached by reading up to it: code that is run again would draw anew."""
        if self._state_of is None or (self._has_drawn and self._repeats_own_code):
            return None
        return self._state_of() if is_of_datasets(self.dataset) else copy.deepcopy(self._state_of())


def _has_a_usable_state(stream: Any) -> bool:
    try:
        tree.encode(stream.state_dict(), "", {})
    except (AttributeError, InputError):
        return False
    return hasattr(stream, "load_state_dict")
