"""What the device was asked to do, for tests of budgets."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

NAME = "simulated"


@dataclass
class Counters:
    launches: Counter = field(default_factory=Counter)
    """By operator. A `_foreach` operator counts once, as on CUDA."""
    syncs: Counter = field(default_factory=Counter)
    """The host's waits for the device, by cause and place."""
    allocated: int = 0
    peak: int = 0
    pinned: int = 0
    """Bytes of pinned host memory, each block rounded up to a power of two, as CUDA's allocator does."""
    capturing: list | None = None
    """The kernels of the graph that is being captured."""


counters = Counters()


def note_sync(cause):
    frame = sys._getframe(1)
    while frame.f_back and _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    counters.syncs[f"{cause} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1


def _is_plumbing(file):
    return "/simulated/" in file or "/torch/" in file
