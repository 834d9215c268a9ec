"""Disks that several machines share: locks where there is no `flock`, and names that a machine has not seen yet."""

import errno
import math
import os
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trainer.errors import TrainerError
from trainer.process.progress import THE_DISK, waiting_for

LEASE_SECONDS = 10.0
LOOKUP_SECONDS = 5.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Lock:
    """It never outlives its holder by more than LEASE_SECONDS, whichever machine that ran on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._flock, self._lease = FileLock(path, thread_local=False), _Lease(path.with_name(f"{path.name}.lease"))

    @property
    def is_held(self) -> bool:
        return self._flock.is_locked or self._lease.is_held

    def acquire(self, patience: float = math.inf) -> bool:
        if not _has_flock(self._path):
            return self._lease.acquire(patience)
        try:
            self._flock.acquire(timeout=-1 if patience == math.inf else patience)
        except Timeout:
            return False
        return True

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def verify(self) -> None:
        """Raise if this process stood still for so long that another has taken the lock."""
        self._lease.verify()

    def release(self) -> None:
        self._flock.release(force=True)
        self._lease.release()

    def is_held_elsewhere(self) -> bool:
        if not os.access(self._path, os.W_OK):
            return False
        if not _has_flock(self._path):
            return self._lease.is_renewed(within=0.3 * LEASE_SECONDS)
        is_free = self.acquire(0)
        self.release()
        return not is_free


def _has_flock(path: Path) -> bool:
    """Where it has none, filelock would leave a file that a kill turns into a lock for ever."""
    if sys.platform == "win32":
        return True
    import fcntl

    with path.open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _NO_FLOCK
    return True


class _Lease:
    """A file that its holder keeps rewriting. Others watch its text, so no two machines' clocks are compared."""

    def __init__(self, path: Path) -> None:
        self._path, self._name = path, uuid.uuid4().hex
        self._renewed_at = 0.0
        self._released = threading.Event()
        self._renewing: threading.Thread | None = None

    @property
    def is_held(self) -> bool:
        return self._renewing is not None

    def _read(self) -> str | None:
        try:
            return self._path.read_text()
        except FileNotFoundError:
            return None

    def _write(self, mode: str) -> None:
        with self._path.open(mode) as file:
            file.write(f"{self._name} {uuid.uuid4().hex}")
        self._renewed_at = time.monotonic()

    def _is_ours(self) -> bool:
        return (self._read() or "").startswith(self._name)

    def is_renewed(self, within: float) -> bool:
        first, deadline = self._read(), time.monotonic() + within
        while (now := self._read()) == first and now is not None and time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 50)
        return now is not None and now != first

    def acquire(self, patience: float) -> bool:
        deadline = time.monotonic() + patience
        while not self._take():
            if time.monotonic() >= deadline:
                return False
        self._released.clear()
        self._renewing = threading.Thread(target=self._renew, name="lease", daemon=True)
        self._renewing.start()
        return True

    def _take(self) -> bool:
        with suppress(FileExistsError):
            self._write("x")
            return True
        if self.is_renewed(within=LEASE_SECONDS):
            return False
        self._write("w")
        time.sleep(LEASE_SECONDS / 10)  # of two that take it over at once, the later one keeps it
        return self._is_ours()

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 10):
            with suppress(OSError):  # the disk may be back for the next turn
                if not self._is_ours():
                    return
                self._write("r+")

    def verify(self) -> None:
        if self.is_held and time.monotonic() - self._renewed_at > LEASE_SECONDS / 2 and not self._is_ours():
            raise TrainerError(
                f"another job has taken over {self._path.parent} while this one stood still. Let it go on"
            )

    def release(self) -> None:
        if self._renewing is not None:
            self._released.set()
            self._renewing.join()
            self._renewing = None
            with suppress(OSError):
                if self._is_ours():
                    self._path.unlink()


def flush_to_disk(path: Path) -> None:
    """A file's content or a folder's names, so that other machines see them and a power cut leaves them."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        with waiting_for(THE_DISK):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def look_afresh(path: Path) -> None:
    """Before reading what another machine has written. NFS remembers for up to a minute that a name was missing.

    Opening a folder makes the client ask the server whether it has changed.
    """
    for folder in (*reversed(path.absolute().parents), path):
        with suppress(OSError):
            os.scandir(folder).close()


def comes_into_view(path: Path) -> bool:
    deadline = time.monotonic() + LOOKUP_SECONDS
    while True:
        look_afresh(path)
        if (is_there := path.exists()) or time.monotonic() > deadline:
            return is_there
        time.sleep(0.05)
