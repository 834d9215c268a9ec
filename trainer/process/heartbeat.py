"""The watchdogs of a job tell each other of progress through torch's key-value store, which no collective holds up.

The store itself may stall, since it can live in rank 0. So only threads that nobody depends on talk to it.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import torch.distributed as dist

from trainer.process.stall_report import Status, is_suspended

Sign = Literal["progress", "activity"]
_SIGNS: tuple[Sign, ...] = ("progress", "activity")
_FAILURES = (RuntimeError, OSError)  # of a store that has gone; the collectives say so


class Heartbeat:
    def __init__(self, seconds: float, status: Callable[[], Status]) -> None:
        """`seconds` lie between two exchanges. `status` answers another rank's question."""
        self.rank, self._size, self._seconds, self._status = dist.get_rank(), dist.get_world_size(), seconds, status
        self._shared: Any = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        self._sent: set[Sign] = set()
        self._heard: set[Sign] = set()
        self._counts: dict[str, int] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_in_touch, name="pulse", daemon=True)
        self._thread.start()

    def _connect(self) -> Any:
        return dist.PrefixStore("trainer/pulse", self._shared.clone())

    def exchange(self, signs: set[Sign]) -> set[Sign]:
        """Tell of this process's signs, and get those of the whole job since the last call. It never waits."""
        self._sent |= signs
        heard, self._heard = self._heard, set()
        return heard | signs

    def _keep_in_touch(self) -> None:
        with suppress(*_FAILURES):
            store = self._connect()
            store.set(f"process/{self.rank}", json.dumps([socket.gethostname(), os.getpid()]))
            while not self._closed.wait(self._seconds):
                sent, self._sent = self._sent, set()
                if "progress" in sent:  # so a run that goes well costs one request an exchange
                    self._counts["progress"] = store.add("progress", 1)
                    continue
                self._heard |= {sign for sign in _SIGNS if self._has_grown(store, sign, int(sign in sent))}
                if self._has_grown(store, "questions", 0):
                    store.set(f"answer/{self._counts['questions']}/{self.rank}", json.dumps(self._status()))

    def _has_grown(self, store: Any, key: str, own: int) -> bool:
        before, self._counts[key] = self._counts.get(key, 0), store.add(key, own)
        return self._counts[key] > before + own

    def ask(self, occasion: str) -> dict[int, Status] | None:
        """Every rank's status; None if another rank was first to speak on this occasion."""
        statuses, is_first = {self.rank: self._status()}, [True]

        def ask() -> None:
            with suppress(*_FAILURES):
                store = self._connect()
                is_first[0] = store.add(f"spoken/{store.add('progress', 0)}/{occasion}", 1) == 1
                if is_first[0]:
                    statuses.update(self._answers(store))

        (asking := threading.Thread(target=ask, name="question", daemon=True)).start()
        asking.join(self._patience + 2 + self._size / 100)
        if is_first[0] and len(statuses) == 1:
            lost = "and cannot reach the others: rank 0 or its launcher, which holds the job's store, does not answer"
            return {self.rank: statuses[self.rank]._replace(state=f"{statuses[self.rank].state}, {lost}")}
        return statuses if is_first[0] else None

    @property
    def _patience(self) -> float:
        return 2 * self._seconds + 1

    def _answers(self, store: Any) -> dict[int, Status]:
        question, deadline = store.add("questions", 1), time.monotonic() + self._patience
        keys = {rank: f"answer/{question}/{rank}" for rank in range(self._size) if rank != self.rank}
        while not store.check(list(keys.values())) and time.monotonic() < deadline:
            time.sleep(0.1)
        return {
            rank: Status(*json.loads(store.get(key))) if store.check([key]) else _silent(store, rank)
            for rank, key in keys.items()
        }

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1)


def _silent(store: Any, rank: int) -> Status:
    if not store.check([f"process/{rank}"]):
        return Status("has not begun the run", "")
    host, pid = json.loads(store.get(f"process/{rank}"))
    is_stopped = host == socket.gethostname() and is_suspended(pid)
    return Status(f"{'is suspended' if is_stopped else 'does not answer'} (pid {pid} on {host})", "")
