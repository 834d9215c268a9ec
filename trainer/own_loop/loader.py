"""A script's DataLoader, with a position that can be saved between any two batches.

Accelerate's wrapper stays in charge: it shares the batches out, moves them, and ends an epoch's accumulation. Only the
plain loader inside it gives way to one with the same settings, which reports each batch's place.
"""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import xxhash
from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import DataLoader

from trainer.data.fingerprint import digest
from trainer.data.workers import end_workers, starting_workers
from trainer.errors import InputError
from trainer.messages import say, warn
from trainer.own_loop.fetching import Fetcher, Job, Place, Report, is_of_datasets
from trainer.own_loop.generators import Generators, States
from trainer.own_loop.sampler import SamplerState, drawn_apart
from trainer.scoped import setting
from trainer.seeding import borrowed_globals, derive, seed_globals

_KEPT_SETTINGS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
_END = object()


class ResumableLoader:
    def __init__(self, given: Any, rank: int, processes: int) -> None:
        if not hasattr(given, "collate_fn"):
            raise InputError(f"the loader is a {type(given).__name__}. Give the DataLoader that the loop trains on")
        self._given, self._plain, self._rank = given, getattr(given, "base_dataloader", given), rank
        if hasattr(self._plain, "state_dict"):
            raise InputError("the loader is a StatefulDataLoader, whose work this does. Give a plain DataLoader")
        plain, self._fetcher = self._plain, Fetcher(self._plain)
        self._sampler = plain.sampler if plain.batch_sampler is None else plain.batch_sampler
        own_stream = None if is_of_datasets(plain.dataset) else plain.dataset
        self._sampler_state = SamplerState(own_stream if self._fetcher.is_stream else self._sampler, plain)
        self.is_dispatched = issubclass(type(given), DataLoaderDispatcher)
        """The main process loads the batches of all."""
        self._loads_a_batch = processes if self.is_dispatched and not given.split_batches else 1
        self._workers: Any = None
        self._ahead: deque[tuple[Report, States | None]] = deque()
        """Batches that are loaded and not yet used; those of this process with the generators before them."""
        self._position: dict[str, Any] = _start_of_an_epoch({})
        self._resumed: dict[str, Any] = {}

    def settings(self) -> dict[str, Any]:
        """Those that the order depends on, whatever the launch."""
        size = getattr(self._sampler, "batch_size", None)
        rows = None if self._fetcher.is_stream else len(self._plain.dataset)
        return {"the loader's batch_size": size, "the number of examples": rows}

    def batches(self, on_start: Callable[[], None]) -> Iterator[tuple[Any, bool]]:
        """The rest of the epoch, each with whether it is the last. `on_start` comes after Accelerate's own seeding."""
        begin = partial(self._begin, on_start)
        if self._given is self._plain:
            pairs = itertools.pairwise(itertools.chain(begin(), [_END]))
            batches: Any = ((batch, following is _END) for batch, following in pairs)
        else:
            batches = ((batch, self._given.end_of_dataloader) for batch in self._given)
            with setting(self._given, "base_dataloader", _StandIn(self._plain, begin)):
                batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        for batch in batches:
            for _ in range(min(self._loads_a_batch, len(self._ahead))):
                self._use(self._ahead.popleft()[0])
            yield batch

    def _use(self, report: Report) -> None:
        position, worker = self._position, self._worker_of(report.number)
        position["jobs"], position["loaded"] = report.number + 1, position["loaded"] + 1
        position["places"][worker] = position["places"].get(worker, {}) | report.place
        position["order"] = _chained(position["order"], report.indices)

    def _worker_of(self, job: int) -> str:
        return str(job % max(self._plain.num_workers, 1))

    def end_the_epoch(self) -> None:
        """Workers that persist go on with their generators."""
        places = self._position["places"] if self._plain.persistent_workers else {}
        seed = self._position["seed"] if self._plain.persistent_workers else None
        self._position = _start_of_an_epoch({at: {"generators": own["generators"]} for at, own in places.items()}, seed)
        self._ahead.clear()
        if not self._plain.persistent_workers:
            self.close()

    def _begin(self, on_start: Callable[[], None]) -> Iterator[Any]:
        position, resumed, self._resumed = self._position, self._resumed, {}
        if position["seed"] is None:  # torch draws the workers' seed here
            source = self._plain.generator or torch.default_generator
            position["seed"] = source.get_state()
            torch.empty((), dtype=torch.int64).random_(generator=source)
        jobs = self._jobs()
        if position["sampler"] is not None:
            jobs = itertools.chain(list(itertools.islice(jobs, 1)), jobs)
            if resumed:
                self._own_generators().set(resumed["generators"])
        on_start()
        return self._loaded(jobs, resumed.get("ahead", []))

    def _own_generators(self) -> Generators:
        return Generators(self._plain.dataset, self._plain.collate_fn)

    def _jobs(self) -> Iterator[Job]:
        position, workers = self._position, max(self._plain.num_workers, 1)
        first, places = position["jobs"], dict(position["places"])
        if position["sampler"] is None:
            position["sampler"] = self._sampler_state.get()
        else:
            self._sampler_state.set(position["sampler"])
        order = (
            itertools.repeat(None) if self._fetcher.is_stream else self._after_those_done(drawn_apart(self._sampler))
        )
        yield from (Job(number, is_idle=True) for number in range(first - first % workers, first))
        for number, indices in enumerate(order, first):
            yield Job(number, indices, places.get(self._worker_of(number), {}) if number < first + workers else None)

    def _after_those_done(self, order: Iterator[Any]) -> Iterator[Any]:
        found = ""
        for indices in itertools.islice(order, self._position["loaded"]):
            found = _chained(found, indices)
        if self._position["order"] not in (None, found):
            warn(
                "the sampler gives another order than before the resume, so the rest of this epoch is not that of the "
                "uninterrupted run. Let it draw from the global generators, or from one that it keeps as an attribute"
            )
        self._position["order"] = found
        return order

    def _loaded(self, jobs: Iterator[Job], earlier: list[States]) -> Iterator[Any]:
        if self._plain.num_workers:
            results = self._in_workers(jobs)
        else:
            results = self._streamed_here(jobs) if self._fetcher.is_stream else self._indexed_here(jobs, earlier)
        ended, first = set[str](), self._position["jobs"]
        for batch, report, before in results:
            if report.has_a_batch:
                self._ahead.append((report, before))
                yield batch
            elif report.number >= first:
                ended.add(self._worker_of(report.number))
                if len(ended) >= self._plain.num_workers:
                    return

    def _indexed_here(self, jobs: Iterator[Job], earlier: list[States]) -> Iterator[tuple[Any, Report, Any]]:
        """The loop draws from the same generators, and had drawn since the batches that were loaded `earlier`."""
        generators = self._own_generators()
        for job, states in itertools.zip_longest(jobs, earlier):
            job.place = job.place and {}
            with generators.at(states) if states else nullcontext():
                before = generators.get()
                batch, report = self._fetcher[job]
            yield batch, report, before

    def _streamed_here(self, jobs: Iterator[Job]) -> Iterator[tuple[Any, Report, Any]]:
        """As in a worker, the stream has the global generators to itself, so that it can be read again."""
        generators = Generators()
        with borrowed_globals():
            seed_globals(derive(digest([self._position["seed"]]), self._rank))
            states = generators.get()
        for job in jobs:
            with generators.at(states):
                batch, report = self._fetcher[job]
                states = generators.get()
            yield batch, report, None

    def _in_workers(self, jobs: Iterator[Job]) -> Iterator[tuple[Any, Report, Any]]:
        if self._workers is None:
            self._feed = _Feed()
            self._workers = DataLoader(
                self._fetcher,  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._feed,
                collate_fn=list,
                persistent_workers=True,
                worker_init_fn=partial(self._fetcher.start_worker, os.getpid()),
                generator=torch.Generator().set_state(self._position["seed"]),
                **{name: getattr(self._plain, name) for name in _KEPT_SETTINGS},
            )
        self._feed.jobs = jobs
        with starting_workers():
            results = iter(self._workers)
        for batch, report in results:
            yield batch, report, None

    def close(self) -> None:
        if self._workers is not None:
            end_workers(self._workers)
        self._workers = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": self._position,
            "workers": self._plain.num_workers,
            "iteration": getattr(self._given, "iteration", None),
            "sampler": self._sampler_state.get() if self._position["sampler"] is None else None,
            "generators": self._own_generators().get(),
            "ahead": [before for _, before in self._ahead if before],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stored = state

    def resume(self) -> None:
        """From the state that was loaded."""
        self._resumed = state = self._stored
        self._position = state["position"]
        places = self._position["places"].values()
        if state["workers"] != self._plain.num_workers:
            self.keep_only_the_count(self._position["loaded"])
            if places:
                what = "has another order" if self._fetcher.is_stream else "is augmented otherwise"
                say(f"the loader had {state['workers']} worker(s), so from here on the data {what}")
        elif any("batches" in place and place["state"] is None for place in places):
            say("the stream has no state that leads back to its place, so this epoch's rows are read again up to it")

    def keep_only_the_count(self, loaded: int) -> None:
        """For other processes or workers than the checkpoint's. Each goes on after its share of the batches."""
        workers = max(self._plain.num_workers, 1)
        shares = {str(at): {"batches": len(range(at, loaded, workers))} for at in range(workers)}
        places = shares if self._fetcher.is_stream else {}
        self._position |= {"jobs": loaded, "loaded": loaded, "order": None, "places": places}
        self._resumed["ahead"] = []

    def restore_before_the_epoch(self) -> None:
        """Where the loop is entered. The lines before that run at every start."""
        if state := self._resumed:
            if state["iteration"] is not None and hasattr(self._given, "iteration"):
                self._given.iteration = state["iteration"]
            if state["sampler"] is not None:
                self._sampler_state.set(state["sampler"])
                self._own_generators().set(state["generators"])
                self._resumed = {}


def _chained(order: str, indices: Any) -> str:
    """A digest of the indices so far. It is taken for every batch, so the usual ones take a short way."""
    is_usual = type(indices) is list and set(map(type, indices)) == {int}
    return xxhash.xxh3_64_hexdigest(f"{order}{indices}".encode()) if is_usual else digest([order, indices])


def _start_of_an_epoch(places: dict[str, Place], seed: Any = None) -> dict[str, Any]:
    """`seed` is the generator before the workers' seed, and `sampler` its state before its first batch."""
    return {"jobs": 0, "loaded": 0, "order": "", "places": places, "seed": seed, "sampler": None}


class _StandIn:
    def __init__(self, plain: Any, begin: Callable[[], Iterator[Any]]) -> None:
        self._plain, self._begin = plain, begin

    def __iter__(self) -> Iterator[Any]:
        return self._begin()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)


class _Feed:
    """The workers' sampler. torch may ask it for an iterator twice."""

    jobs: Iterator[Job]

    def __iter__(self) -> Iterator[Job]:
        return self.jobs
