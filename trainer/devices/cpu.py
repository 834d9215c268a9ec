"""This machine's processor."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch


def usable_cores() -> int:
    physical = psutil.cpu_count(logical=False) or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else physical
    return max(1, min(physical, allowed) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def cpu_features() -> dict[str, Any]:
    """Its name and its instruction sets. Where torch is too old to tell them, Linux's own list does."""
    if hasattr(torch.cpu, "get_capabilities"):
        return dict(torch.cpu.get_capabilities())
    listed = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    entries = dict(re.findall(r"^(model name|flags|Features)\s*: (.*)", listed, re.MULTILINE))
    flags = dict.fromkeys(entries.get("flags", entries.get("Features", "")).split(), True)
    return {"cpu_name": entries.get("model name", "")} | flags | {"avx512_f": "avx512f" in flags}


def is_native(precision: str) -> bool:
    return any(present is True and precision in name for name, present in cpu_features().items())
