"""Rows to collated micro-batches. This is the part that runs in the loader's workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainer.data.collate import stack
from trainer.data.indexed import Rows
from trainer.errors import BadRecord, InputError, TrainerError
from trainer.seeding import derive, seed_globals

_REPLACEMENTS = 100


class SeededTransform:
    """A transform that is handed its example's seed and epoch, which spares seeding three global generators."""

    def __call__(self, row: Any, seed: int = 0, epoch: int = 0) -> Any:
        raise NotImplementedError


@dataclass
class Job:
    """Micro-batches to make. Their items are row numbers for indexed data, and the rows themselves for a stream."""

    items: Any
    first: int
    """The place of the first item in the run's whole sequence of examples. Seeds follow from it."""
    spares: Sequence[Any] = ()
    """Stream rows that stand in for corrupt ones."""


@dataclass
class Loaded:
    batches: list[Any] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    error: TrainerError | None = None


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

    def __getitem__(self, job: Job) -> Loaded:
        loaded = Loaded()
        try:
            for start in range(0, len(job.items), self.micro_batch_size):
                self._load(job, start, loaded)
        except TrainerError as error:
            # Raised in a worker, its message would reach the user wrapped in a traceback.
            loaded.error = error
        return loaded

    @property
    def uses_globals(self) -> bool:
        """Whether loading seeds the global generators, and leaves them so."""
        return self._may_draw or self.collate is not None

    @property
    def _would_round(self) -> bool:
        return self.float64 and self.rows is not None and self.rows.stacks_as_float32

    @property
    def _may_draw(self) -> bool:
        own_transform = self.transform is not None and not isinstance(self.transform, SeededTransform)
        return own_transform or (self.rows is not None and self.rows.may_draw)

    def _load(self, job: Job, start: int, loaded: Loaded) -> None:
        items = job.items[start : start + self.micro_batch_size]
        size, batch = len(items), None
        if self.rows is not None and self.transform is None and self.collate is None and not self._would_round:
            batch = self.rows.stacked(items)
        if batch is None:
            if not (examples := self.examples(Job(items, job.first + start, job.spares), loaded.skipped)):
                return
            if self.collate:
                seed_globals(derive(self.seed, "collate", self.training, job.first + start))
            size, batch = len(examples), self.collate(examples) if self.collate else stack(examples, self.float64)
        loaded.batches.append(batch)
        loaded.sizes.append(size)
        loaded.counts.append(int(self.count(batch)) if self.count else size)

    def examples(self, job: Job, skipped: list[str]) -> list[Any]:
        """The transformed examples. A corrupt one is replaced in training, and left out in evaluation."""
        fetched = self._fetch_together(job.items)
        if self.rows is None and self.transform is None:
            return list(fetched)
        may_draw, examples = self._may_draw, []
        for offset, item in enumerate(job.items):
            place = job.first + offset
            for attempt in range(_REPLACEMENTS):
                try:
                    examples.append(self._example(item, None if attempt else fetched[offset], place, may_draw))
                    break
                except BadRecord as bad:
                    if not self.skip_bad:
                        raise bad.refusal() from bad.__cause__
                    if attempt == 0:
                        skipped.append(str(bad))
                    if not self.training:
                        break
                    draw = derive(self.seed, "replacement", place, attempt)
                    item = draw % len(self.rows) if self.rows is not None else job.spares[draw % len(job.spares)]
            else:
                raise InputError(f"{skipped[-1]}, and so are {_REPLACEMENTS} records tried in its place. Mend the data")
        return examples

    def _fetch_together(self, items: Any) -> Sequence[Any]:
        if self.rows is None:
            return list(items)
        if not self.rows.may_draw:
            try:
                return self.rows.rows(np.asarray(items))
            except (OSError, ValueError, BadRecord):
                pass  # fetched one by one, the corrupt row is named
        return [None] * len(items)

    def _example(self, item: Any, row: Any, place: int, may_draw: bool) -> Any:
        seed = derive(self.seed, "example", self.training, place) if may_draw or self.transform else 0
        if may_draw:
            seed_globals(seed)
        try:
            if row is None:
                row = item if self.rows is None else self.rows.row(int(item))
            if isinstance(self.transform, SeededTransform):
                return self.transform(row, seed, 0 if self.rows is None else place // len(self.rows))
            return self.transform(row) if self.transform else row
        except (TrainerError, MemoryError):
            raise
        except Exception as error:
            data = "training" if self.training else "validation"
            name = f"example {place} of the {data} stream" if self.rows is None else f"row {item} of the {data} data"
            if isinstance(error, OSError | ValueError):  # what decoders raise; anything else is a bug in the code
                raise BadRecord(f"{name} cannot be read: {type(error).__name__}: {error}") from error
            error.add_note(f"while reading {name}")
            raise
