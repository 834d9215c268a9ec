"""Counters of a run's progress, and what each thread waits for. The watchdog reads them."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

THE_OTHERS = "the other processes"
THE_DISK = "the disk"
A_CHECKPOINT = "a checkpoint to be written"

ticks = unseen_ticks = 0
"""They only ever grow. The second counts work that cannot be seen to advance."""
workers: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""The processes that load data for this one."""
_waits: dict[int, str] = {}


def made() -> None:
    global ticks
    ticks += 1


def may_be_made() -> None:
    """As by a slow upload to a store that answers. A stop waits for it, but the stall timeout still runs."""
    global unseen_ticks
    unseen_ticks += 1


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
