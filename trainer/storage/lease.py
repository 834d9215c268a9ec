"""Keeps two jobs from writing to one store. This module does not import torch.

A lease is a numbered file, and the highest number holds. A job creates the next number only if the last one was given
back or has not been rewritten for a while, and the store lets only one create it. No two clocks are compared.
"""

import threading
import time
import uuid
from contextlib import suppress

from trainer.errors import TrainerError, number_from_env
from trainer.storage.connection import RENEWING_THREAD
from trainer.storage.locations import RemotePath

LEASES = ".leases"
_GIVEN_BACK = b"given back"


def _seconds() -> float:
    return number_from_env("TRAINER_LEASE_SECONDS", 15)


class Lease:
    def __init__(self, root: RemotePath) -> None:
        self._root, self._folder, self._name = root, root / LEASES, uuid.uuid4().hex
        self.number: int | None = None
        """The job's other processes take it from the one that holds the lease."""
        self._is_lost = False
        self._released = threading.Event()
        self._renewing: threading.Thread | None = None

    def _file(self, number: int) -> RemotePath:
        return self._folder / f"{number:08d}"

    def _numbers(self) -> list[int]:
        return [int(name) for name in self._folder.entries() if name.isdecimal()]

    def _look(self) -> tuple[int, bytes]:
        number = max(self._numbers(), default=0)
        with suppress(FileNotFoundError):
            return number, self._file(number).read_bytes() if number else _GIVEN_BACK
        return number, b""

    def _watch(self, seconds: float) -> tuple[int, bool]:
        """The highest number, and whether its holder has shown that it is alive."""
        first = now = self._look()
        deadline = time.monotonic() + seconds
        while now == first and now[1] != _GIVEN_BACK and time.monotonic() < deadline:
            time.sleep(_seconds() / 50)
            now = self._look()
        return now[0], now != first and now[1] != _GIVEN_BACK

    def is_held_elsewhere(self) -> bool:
        return self._watch(0.3 * _seconds())[1]

    def acquire(self, patience: float) -> bool:
        deadline = time.monotonic() + patience
        while not self._take():
            if time.monotonic() >= deadline:
                return False
        self._renewing = threading.Thread(target=self._renew, name=RENEWING_THREAD, daemon=True)
        self._renewing.start()
        return True

    def _take(self) -> bool:
        last, is_alive = self._watch(_seconds())
        if is_alive:
            return False
        with suppress(FileExistsError):  # also of our own first attempt, whose answer was lost
            self._file(last + 1).create(text := self._new_text())
        time.sleep(_seconds() / 50)  # a store that ignores the condition leaves the lease to the later of two
        if self._look() != (last + 1, text):
            return False
        self.number = last + 1
        for number in self._numbers():
            if number <= last:
                self._file(number).unlink()
        return True

    def _new_text(self) -> bytes:
        return f"{self._name} {uuid.uuid4().hex}".encode()

    def _renew(self) -> None:
        while not self._released.wait(_seconds() / 10) and not self._is_lost:
            with suppress(TrainerError, OSError):  # an upload says so if the store stays down
                self._write(self._new_text())
        with suppress(TrainerError, OSError):
            self._write(_GIVEN_BACK)

    def _write(self, text: bytes) -> None:
        if self._is_the_highest():
            self._file(self.number or 0).write_bytes(text)

    def _is_the_highest(self) -> bool:
        self._is_lost |= max(self._numbers(), default=0) != self.number
        return not self._is_lost

    def verify(self) -> None:
        """Asks the store, so call it right before writing."""
        if self._released.is_set() or not self._is_the_highest():
            raise self._loss()

    def raise_if_lost(self) -> None:
        """Without waiting for the store."""
        if self._is_lost:
            raise self._loss()

    def _loss(self) -> TrainerError:
        return TrainerError(
            f"this job no longer holds the lease of {self._root}: another has taken over while it stood still or was "
            "cut off, or the files there were deleted. It has written nothing since; let the other go on"
        )

    def release(self) -> None:
        self._released.set()
        if self._renewing is not None:
            self._renewing.join(_seconds() / 3)  # on a store that is down it runs out by itself
