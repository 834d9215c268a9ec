"""Signs that a run is getting on, and what each thread waits for. The watchdog reads them."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

THE_OTHERS = "the other processes"
THE_DISK = "the disk"
A_CHECKPOINT = "a checkpoint to be written"

signs = pleas = 0
workers: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""The processes that load data for this one."""
_waits: dict[int, str] = {}


def made() -> None:
    global signs
    signs += 1


def ask_for_patience() -> None:
    """The work may well be getting on unseen. A stop then waits for it, but the stall timeout still runs."""
    global pleas
    pleas += 1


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
