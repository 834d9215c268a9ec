"""Runs loading jobs in order: here, or ahead of time in a DataLoader's persistent workers."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from trainer.config import Config
from trainer.data.examples import Examples, Job, Loaded
from trainer.data.mapped import require_intact_mappings
from trainer.data.placement import map_tensors
from trainer.data.shipping import Parcel, Shipped, obstacle
from trainer.devices.cpu import usable_cores
from trainer.devices.device import pins_memory
from trainer.errors import InputError
from trainer.messages import say
from trainer.private.loaders import stop_workers, worker_processes
from trainer.process import progress
from trainer.process.signals import STOP_SIGNALS, Interrupted, on_the_main_thread
from trainer.process.stall_report import STACK_SIGNAL
from trainer.seeding import borrowed_globals


def worker_count(examples: Examples, data: Any, config: Config, device: torch.device) -> int:
    if device.type == "cpu":
        return config.workers or 0  # the cores are busy with the model, and a worker would only take one from it
    if _lies_on_a_device(examples):
        if config.workers:
            raise InputError(
                f"the data is on the {device.type} device, which loader workers cannot use. Drop --workers"
            )
        return 0
    if config.workers is not None:
        return config.workers
    count = min(4, usable_cores() - 1)
    if count and (reason := obstacle((examples, data))):
        if examples.training:
            say(f"the data is loaded without workers, which are spawned here: {reason}")
        return 0
    return count


def _lies_on_a_device(examples: Examples) -> bool:
    on_cpu: list[bool] = []
    with borrowed_globals(), suppress(OSError, ValueError, InputError):  # a corrupt row is named when its turn comes
        for part in (examples, *examples.sources.values()):
            map_tensors(part.rows and part.rows.row(0), lambda tensor: on_cpu.append(tensor.is_cpu))
    return not all(on_cpu)


class Workers:
    def __init__(self, examples: Examples, count: int, device: torch.device) -> None:
        self._examples, self.count, self._pin_memory = examples, count, pins_memory(device)
        self._feed = _Feed()
        self._loader: Any = None

    def run(self, jobs: Iterator[tuple[Job, Any]]) -> Iterator[tuple[Loaded, Any]]:
        """Each job's result with its tag. The tag travels with its job, however far the workers are ahead."""
        require_intact_mappings()
        results = self._run_ahead(jobs) if self.count else ((self._examples[job], tag) for job, tag in jobs)
        for loaded, tag in results:
            if loaded.error:
                raise loaded.error
            require_intact_mappings()
            progress.made()
            yield loaded, tag
            require_intact_mappings()  # before as well, since reading a file that was cut would end the process

    def _run_ahead(self, jobs: Iterator[tuple[Job, Any]]) -> Iterator[tuple[Loaded, Any]]:
        self._feed.start(jobs)
        with starting_workers(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            if self._loader is None:
                self._loader = self._new_loader()
            results = iter(self._loader)
        progress.workers.update(workers := worker_processes(self._loader))
        try:
            while self._feed.error is None and (result := next(results, None)) is not None:
                if self._feed.error is None:
                    yield result, self._feed.tags.popleft()
        except Interrupted:
            for worker in workers:  # or each stalled one would be given five seconds to end
                with suppress(RuntimeError):  # torch's word that a worker has died
                    worker.kill()
                    worker.join()
            raise
        except (ConnectionError, EOFError, FileNotFoundError) as error:
            # torch only looks whether a worker is alive, which one that dies while it hands a batch over still is.
            for worker in workers:
                worker.join(1)
                if not worker.is_alive():
                    raise RuntimeError(f"DataLoader worker (pid {worker.pid}) exited unexpectedly") from error
            raise
        if self._feed.error:
            raise self._feed.error

    def _new_loader(self) -> Any:
        return DataLoader(
            Shipped(self._examples),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._feed,
            num_workers=self.count,
            collate_fn=Parcel,
            pin_memory=self._pin_memory,
            persistent_workers=True,
            worker_init_fn=partial(start_worker, os.getpid()),
            generator=torch.Generator(),  # else each iterator draws from the global generator
        )

    def close(self) -> None:
        if self._loader is not None:
            end_workers(self._loader)
        self._loader = None


def end_workers(loader: Any) -> None:
    """They ignore SIGTERM, which is how torch would end those that linger."""
    with suppress(RuntimeError):  # a worker that died has been reported already
        stop_workers(loader)
    for worker in worker_processes(loader):
        worker.kill()
        worker.join()


class _Feed:
    """The DataLoader's sampler."""

    def start(self, jobs: Iterator[tuple[Job, Any]]) -> None:
        self._jobs = jobs
        self.tags: deque[Any] = deque()
        self.error: BaseException | None = None

    def __iter__(self) -> Iterator[Job]:
        # A stream's reading threads start in here. They, and the wait for the first windows, must not hold signals.
        release_signals()
        try:
            for job, tag in self._jobs:
                self.tags.append(tag)
                yield job
        except (Exception, Interrupted) as error:
            self.error = error  # raised from in here, it would leave the loader half made and its workers running


@contextmanager
def starting_workers() -> Iterator[None]:
    """It holds the stop signals. A new worker inherits that, and so cannot be ended before it ignores them."""
    earlier = set(multiprocessing.active_children())
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with _deaths_unannounced():
            yield
    except BaseException:
        # Nothing else knows these yet, and at its exit Python would send them SIGTERM and wait for ever.
        for worker in set(multiprocessing.active_children()) - earlier:
            with suppress(RuntimeError):  # torch's word that a worker has died
                worker.kill()
                worker.join()
        raise
    finally:
        release_signals()


@contextmanager
def _deaths_unannounced() -> Iterator[None]:
    """torch's handler raises at any line, which inside a fork leaves locks held. Its loader polls for deaths too."""
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") and on_the_main_thread() else None
    if is_torchs := getattr(handler, "__module__", "").startswith("torch."):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        if is_torchs:
            signal.signal(signal.SIGCHLD, handler)


def release_signals() -> None:
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def start_worker(parent: int, _index: int = 0) -> None:
    # Launchers and terminals signal the whole tree, and the trainer needs its workers to finish the step.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if STACK_SIGNAL:
        faulthandler.register(STACK_SIGNAL, 2, all_threads=False)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    sys.excepthook = _unless_the_trainer_hung_up


def _unless_the_trainer_hung_up(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """multiprocessing prints a traceback if the trainer fails while it fetches a tensor, which hides the real cause."""
    if not isinstance(error, ConnectionError | EOFError):
        sys.__excepthook__(kind, error, trace)


def _die_with(parent: int) -> None:
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)
