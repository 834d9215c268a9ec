"""Rows to collated micro-batches. This is the part that runs in the loader's workers."""

import copy
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from trainer.config import Config
from trainer.data.collate import stack
from trainer.data.indexed import Rows
from trainer.data.mixture import Mixture
from trainer.data.opening import Data
from trainer.data.placement import pinned
from trainer.data.records import Tally
from trainer.data.stream import Stream
from trainer.errors import BadRecord, InputError, TrainerError
from trainer.seeding import derive, derive_each, seed_globals
from trainer.task import Task

_REPLACEMENTS, _SPARES_TRIED, _RESERVE = 100, 10, 16

WholeBatches = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]
"""Row numbers with their seeds and epochs, to a collated batch."""


class SeededTransform:
    """A transform that is handed its example's seed and epoch, which spares seeding three global generators."""

    def __call__(self, row: Any, seed: int = 0, epoch: int = 0) -> Any:
        raise NotImplementedError

    def for_whole_batches(self, rows: Rows, device: torch.device) -> WholeBatches | None:
        """A faster way to the same batches, from a copy of the rows on the device. None if there is none."""
        return None


@dataclass
class Job:
    """Micro-batches to make. Their items are row numbers for indexed data, and the rows themselves for a stream."""

    items: Any
    first: int
    """The place of the first item in the run's whole sequence of examples. Seeds follow from it."""
    spares: Sequence[Sequence[Any]] = ()
    """For each row of a stream, those that stand in for it if it is corrupt."""
    epoch: int | None = None
    """Where it does not follow from the place."""
    edges: Sequence[int] | None = None
    """Of this process's micro-batches, where the items are a whole step's and its size varies."""


@dataclass
class Loaded:
    tally: Tally
    batches: list[Any] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    error: TrainerError | None = None

    def pin_memory(self) -> "Loaded":
        """The DataLoader's pinning thread calls this."""
        return replace(self, batches=pinned(self.batches))


@dataclass
class Examples:
    """To a DataLoader this is a dataset whose keys are jobs."""

    rows: Rows | None
    transform: Any
    collate: Callable[[list[Any]], Any] | None
    count: Callable[[Any], Any] | None
    micro_batch_size: int
    seed: int
    training: bool
    skip_bad: bool
    float64: bool = False
    """Whether Python's and NumPy's floats keep their precision. For any other model they become float32."""
    name: str = "training"
    reserve: Sequence[Any] = ()
    """A stream's first rows, for a corrupt one whose spares are corrupt too."""
    sources: dict[str, "Examples"] = field(default_factory=dict)
    """Those of a mixture."""
    whole_batches: WholeBatches | None = None

    def __getitem__(self, job: Job) -> Loaded:
        loaded = Loaded(Tally(self.skip_bad, quiet=True))
        try:
            even = range(0, len(job.items) + self.micro_batch_size, self.micro_batch_size)
            for start, stop in itertools.pairwise(job.edges or even):
                # Every process needs as many micro-batches, so an empty one gets a filler, which counts for nothing.
                self._load(job, *((start, stop) if start < stop else (0, 1)), loaded)
                if start == stop:
                    loaded.sizes[-1] = loaded.counts[-1] = 0
        except TrainerError as error:
            # Raised in a worker, its message would reach the user wrapped in a traceback.
            loaded.error = error
        return loaded

    @property
    def uses_globals(self) -> bool:
        """Whether loading seeds the global generators, and leaves them so."""
        return self.collate is not None or any(part._may_draw for part in (self, *self.sources.values()))

    @property
    def _would_round(self) -> bool:
        return self.float64 and self.rows is not None and self.rows.stacks_as_float32

    @property
    def _may_draw(self) -> bool:
        own_transform = self.transform is not None and not isinstance(self.transform, SeededTransform)
        return own_transform or (self.rows is not None and self.rows.may_draw)

    def _load(self, job: Job, start: int, stop: int, loaded: Loaded) -> None:
        items = job.items[start:stop]
        size, batch = len(items), None
        if self.rows is not None and self.whole_batches:
            places = range(job.first + start, job.first + start + size)
            seeds = derive_each(self.seed, "example", self.training, last=places)
            batch = self.whole_batches(items, seeds, np.arange(places.start, places.stop) // len(self.rows))
        elif self.rows is not None and self.transform is None and self.collate is None and not self._would_round:
            batch = self.rows.stacked(items)
        if batch is None:
            spares = job.spares[start:stop]
            if not (examples := self.examples(Job(items, job.first + start, spares), loaded.tally)):
                return
            if self.collate:
                seed_globals(derive(self.seed, "collate", self.training, job.first + start))
            size, batch = len(examples), self.collated(examples)
        loaded.batches.append(batch)
        loaded.sizes.append(size)
        loaded.counts.append(int(self.count(batch)) if self.count else size)

    def collated(self, examples: list[Any]) -> Any:
        return self.collate(examples) if self.collate else stack(examples, self.float64)

    def examples(self, job: Job, tally: Tally) -> list[Any]:
        """The transformed examples. A corrupt one is replaced in training, and left out in evaluation."""
        if self.sources:
            return [
                self.sources[source].examples(Job([item], job.first + at, job.spares[at : at + 1], epoch), tally)[0]
                for at, (source, item, epoch) in enumerate(job.items)
            ]
        fetched = self._fetch_together(job.items)
        if self.rows is None and self.transform is None:
            return list(fetched)
        may_draw, examples = self._may_draw, []
        for offset, item in enumerate(job.items):
            place = job.first + offset
            try:
                examples.append(self._example(item, fetched[offset], place, job.epoch, may_draw))
            except BadRecord as bad:
                tally.corrupt(bad)
                if self.training:
                    examples.append(self._replacement(bad, job, offset))
        return examples

    def _replacement(self, bad: BadRecord, job: Job, offset: int) -> Any:
        place = job.first + offset
        for attempt in range(_REPLACEMENTS):
            draw = derive(self.seed, "replacement", place, attempt)
            if self.rows is not None:
                item = draw % len(self.rows)
            else:
                spares = self.reserve if self.reserve and attempt >= _SPARES_TRIED else job.spares[offset]
                item = spares[draw % len(spares)]
            with suppress(BadRecord):
                return self._example(item, None, place, job.epoch, self._may_draw)
        raise InputError(f"{bad}, and so are {_REPLACEMENTS} records tried in its place. Mend the data")

    def _fetch_together(self, items: Any) -> Sequence[Any]:
        if self.rows is None:
            return list(items)
        if not self.rows.may_draw:
            try:
                return self.rows.rows(np.asarray(items))
            except (OSError, ValueError, BadRecord):
                pass  # fetched one by one, the corrupt row is named
        return [None] * len(items)

    def _example(self, item: Any, row: Any, place: int, epoch: int | None, may_draw: bool) -> Any:
        seed = derive(self.seed, "example", self.training, place) if may_draw or self.transform else 0
        if may_draw:
            seed_globals(seed)
        try:
            if self.rows is None:
                row = copy.copy(item) if self.skip_bad else item  # it is also a spare, and a transform may change it
            elif row is None:
                row = self.rows.row(int(item))
            if isinstance(self.transform, SeededTransform):
                if epoch is None:
                    epoch = 0 if self.rows is None else place // len(self.rows)
                return self.transform(row, seed, epoch)
            return self.transform(row) if self.transform else row
        except (TrainerError, MemoryError):
            raise
        except Exception as error:
            data = self.name
            name = f"example {place} of the {data} stream" if self.rows is None else f"row {item} of the {data} data"
            if isinstance(error, OSError | ValueError):  # what decoders raise; anything else is a bug in the code
                raise BadRecord(f"{name} cannot be read: {type(error).__name__}: {error}") from error
            error.add_note(f"while reading {name}")
            raise


def make_examples(task: Task, data: Data, config: Config, training: bool) -> Examples:
    examples = Examples(
        rows=data if isinstance(data, Rows) else None,
        transform=task.transform if training else task.val_transform or task.transform,
        collate=task.collate,
        count=None if task.rollout else task.count,
        micro_batch_size=config.micro_batch_size or config.batch_size,
        seed=config.seed if training else 0,
        training=training,
        skip_bad=config.skip_bad_rows,
        float64=_is_float64(task.model),
        name="training" if training else "validation",
    )
    if isinstance(data, Mixture):
        for name, source in data.sources.items():
            examples.sources[name] = replace(make_examples(task, source, config, training), name=repr(name))
    elif type(data) is Stream and training and config.skip_bad_rows and task.transform:
        examples.reserve = list(itertools.islice(data.in_order(Tally(skip_bad=True, quiet=True)), _RESERVE))
    return examples


def _is_float64(model: torch.nn.Module) -> bool:
    """By most of its weights."""
    sizes = [(p.dtype in (torch.float64, torch.complex128), 1 if is_lazy(p) else p.numel()) for p in model.parameters()]
    return sum(size if is_double else -size for is_double, size in sizes) > 0
