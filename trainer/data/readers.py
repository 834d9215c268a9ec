"""Where lanes are read: on demand, ahead in a thread, or ahead in worker processes that own whole lanes."""

import atexit
import io
import multiprocessing
import os
import pickle
import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from trainer.data.lane import Cursor, Lane, Window, window_of
from trainer.data.shipping import Shipped
from trainer.data.stream import Shards
from trainer.data.workers import release_signals, start_worker, starting_workers
from trainer.errors import TrainerError
from trainer.process import progress

_EXIT_WAIT_SECONDS = 10
Read = Callable[[int, Cursor], Window]


def _remote_name(shards: Shards) -> str | None:
    return shards.source.name if shards.source is not None and not shards.source.files[0].is_local else None


class Readers:
    """All lanes are added before `start`. A lane goes to a worker when it is first asked for, so each gets as many."""

    def __init__(self, workers: int = 0, device: torch.device | None = None) -> None:
        """Without a device to train on, nothing is read ahead."""
        self._workers, self._device = workers, device
        self._lanes: list[Lane] = []
        self._for_workers: dict[int, str] = {}
        """What each of these lanes reads, in words."""
        self._processes: list[_Process] = []
        self._thread = _Ahead(self._read_here, self._close_threaded_lanes)
        self._homes: dict[int, _Ahead] = {}
        self._dealt = 0
        self._asked: dict[int, tuple[tuple[int, int], Future[Window]]] = {}

    def add(self, lane: Lane, shards: Shards, uses_a_device: bool) -> int:
        self._lanes.append(lane)
        key = len(self._lanes) - 1
        if self._workers and not shards.stays_in_this_process and not uses_a_device:
            self._for_workers[key] = f"from the server of {name}" if (name := _remote_name(shards)) else "the stream"
        elif not shards.whole.runs_own_code and self._gains_from_a_thread(shards):
            self._homes[key] = self._thread  # the user's code would share the global generators with the model there
        return key

    def _gains_from_a_thread(self, shards: Shards) -> bool:
        """On a CPU, all that a thread can hide is the wait for a server."""
        return self._device is not None and (_remote_name(shards) is not None or self._device.type != "cpu")

    def start(self) -> None:
        count = min(self._workers, len(self._for_workers))
        self._processes = [_Process(self._lanes, self._for_workers) for _ in range(count)]

    def ask(self, key: int, cursor: Cursor) -> None:
        """Begin to read this window, if that can be done meanwhile."""
        if key in self._for_workers and key not in self._homes:
            self._homes[key] = self._processes[self._dealt % len(self._processes)].ahead
            self._dealt += 1
        if key in self._homes and (key not in self._asked or self._asked[key][0] != window_of(cursor)):
            self._asked[key] = window_of(cursor), self._homes[key].submit(key, cursor)

    def get(self, key: int, cursor: Cursor) -> Window:
        self.ask(key, cursor)
        window = self._asked.pop(key)[1].result() if key in self._asked else self._read_here(key, cursor)
        progress.made()
        return window

    def _read_here(self, key: int, cursor: Cursor) -> Window:
        return self._lanes[key].read(cursor)

    def _close_threaded_lanes(self) -> None:
        for key, home in self._homes.items():
            if home is self._thread:
                self._lanes[key].close()

    def close(self) -> None:
        self._thread.stop()
        for process in self._processes:
            process.end()
        for key, lane in enumerate(self._lanes):
            if key not in self._homes:
                lane.close()
        self._asked.clear()


class _Ahead:
    """A thread that reads windows in the order in which they were asked for. It starts with the first."""

    def __init__(self, read: Read, at_the_end: Callable[[], None]) -> None:
        self._read, self._at_the_end, self._is_stopped = read, at_the_end, False
        self._wanted: queue.SimpleQueue[tuple[int, Cursor, Future[Window]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="stream", daemon=True)

    def submit(self, key: int, cursor: Cursor) -> Future[Window]:
        if self._thread.ident is None:
            atexit.register(self._stop_and_wait)
            self._thread.start()
        future: Future[Window] = Future()
        self._wanted.put((key, cursor, future))
        return future

    def _serve(self) -> None:
        while (wanted := self._wanted.get()) and not self._is_stopped:
            key, cursor, future = wanted
            try:
                future.set_result(self._read(key, cursor))
            except BaseException as error:
                future.set_exception(error)
            del wanted, future
        self._at_the_end()
        atexit.unregister(self._stop_and_wait)

    def stop(self) -> None:
        self._is_stopped = True
        self._wanted.put(None)

    def _stop_and_wait(self) -> None:
        """Python aborts if it shuts down while a thread is inside pyarrow. A read that hangs is not waited for."""
        self.stop()
        self._thread.join(_EXIT_WAIT_SECONDS)


class _Process:
    """Not a DataLoader's worker, in which `datasets` would silently shard each unit once more."""

    def __init__(self, lanes: list[Lane], what_they_read: dict[int, str]) -> None:
        self._what_they_read = what_they_read
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.Process(target=_serve, args=(Shipped(lanes), theirs, os.getpid()), daemon=True)
        with starting_workers():
            self._process.start()
            theirs.close()
            progress.workers.add(self._process)
            self.ahead = _Ahead(self._read, self._pipe.close)
            atexit.register(self.end)  # before multiprocessing's own handler, whose SIGTERM the worker ignores

    def _read(self, key: int, cursor: Cursor) -> Window:
        try:
            self._pipe.send((key, cursor))
            with progress.waiting_for(
                f"the worker with pid {self._process.pid}, which reads {self._what_they_read[key]}"
            ):
                answer = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise TrainerError(
                f"a worker that reads the stream died (pid {self._process.pid}), as happens when memory runs out. The "
                "last checkpoint is sound; go on with fewer --workers, or with --workers 0 to see the error of a crash"
            ) from error
        if isinstance(answer, Exception):
            raise answer
        return answer

    def end(self) -> None:
        atexit.unregister(self.end)
        self.ahead.stop()
        self._process.kill()
        self._process.join()


def _serve(lanes: Shipped, pipe: Any, parent: int) -> None:
    start_worker(parent)
    release_signals()
    torch.set_num_threads(1)
    while True:
        key, cursor = pipe.recv()
        try:
            answer = _packed(lanes[key].read(cursor))
        except TrainerError as error:
            answer = _packed(error)
        except Exception:
            answer = _packed(RuntimeError(f"a worker failed to read the stream:\n{traceback.format_exc()}"))
        pipe.send_bytes(answer)


class _ByValue(pickle.Pickler):
    """torch would send each tensor through a shared-memory file of its own, and a row's view with all its base."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return NotImplemented
        flat = value.detach().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
        return _tensor, (flat.view(torch.uint8).numpy(), value.dtype, value.shape)


def _tensor(data: Any, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)


def _packed(value: Any) -> memoryview:
    _ByValue(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getbuffer()
