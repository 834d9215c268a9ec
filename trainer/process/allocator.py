"""glibc's allocator, whose defaults suit neither a step on a CPU nor a sharded model."""

import ctypes
import os
import platform
from functools import cache
from typing import Any

from trainer.process.host import owns_the_process


def keep_freed_memory(sharded: bool) -> None:
    """glibc hands each large tensor back to the system, and every step then faults the same pages in again.

    A sharded run is short of memory and not of time, and what glibc keeps would double its size. The settings cannot be
    read or undone, so a process that is not ours keeps its own.
    """
    if owns_the_process() and (libc := _glibc()) and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(mmap_threshold, 1 << 20 if sharded else 32 << 20)
        libc.mallopt(trim_threshold, 32 << 20 if sharded else 1 << 30)


def return_freed_memory() -> None:
    """glibc seldom reuses the room of a freed tensor for the next of its size, so making many in turn adds up."""
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
