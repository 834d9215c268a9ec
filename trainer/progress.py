"""Signs that a run is getting on, and what each thread waits for. The watchdog reads them."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

THE_OTHERS = "the other processes"
THE_DISK = "the disk"
THE_STORE = "the store"
A_CHECKPOINT = "a checkpoint to be written"

signs = 0
workers: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""The processes that load data for this one."""
_waits: dict[int, str] = {}


def made() -> None:
    global signs
    signs += 1


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """`what` completes "it waits for"."""
    outer = _waits.get(thread := threading.get_ident())
    _waits[thread] = what
    try:
        yield
    finally:
        if outer is None:
            del _waits[thread]
        else:
            _waits[thread] = outer


def waits() -> dict[int, str]:
    """By thread."""
    return _waits.copy()
