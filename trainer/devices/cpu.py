"""What it takes to run every strategy and precision on a CPU, and the host's allocator."""

import ctypes
import os
import platform
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import DistributedType, InitProcessGroupKwargs

from trainer.errors import InputError, require
from trainer.messages import warn
from trainer.process.launcher import Launch


def usable_cores() -> int:
    physical = psutil.cpu_count(logical=False) or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else physical
    return max(1, min(physical, allowed) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def keep_freed_memory(sharded: bool) -> None:
    """glibc hands each large tensor back to the system, and every step then faults the same pages in again.

    A sharded run is short of memory and not of time, and what glibc keeps would double its size.
    """
    if (libc := _glibc()) and not any(name.startswith("MALLOC_") for name in os.environ):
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


def adapt_launch(strategy: str, launch: Launch, options: dict[str, Any]) -> None:
    """Complete the `Accelerator`'s options."""
    if launch.launcher is not None and not launch.threads_chosen:
        # The launchers default to one thread, which suits a process that only feeds a GPU.
        torch.set_num_threads(usable_cores())
    os.environ["DS_ACCELERATOR"] = "cpu"  # Accelerate also imports DeepSpeed under FSDP, if it is installed
    if strategy == "DeepSpeed":
        if options["mixed_precision"] == "fp16":
            raise InputError("DeepSpeed has no fp16 on a CPU. Add --precision fp32 or --precision bf16")
        # Told of the CPU, Accelerate drops DeepSpeed for DDP; told of no backend, it runs the ranks apart.
        os.environ.pop("ACCELERATE_USE_CPU", None)
        options["kwargs_handlers"].append(InitProcessGroupKwargs(backend="gloo"))
        # This optional kernel takes over a minute to build, and a killed build hangs the next launch.
        require("deepspeed", "deepspeed", "DeepSpeed").ops.__compatible_ops__["deepspeed_shm_comm"] = False
        return
    options["cpu"] = True
    if strategy == "FSDP":
        # Accelerate only turns FSDP on for what it believes to be a multi-GPU launch.
        PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU


def adapt_precision(accelerator: Accelerator) -> None:
    precision = accelerator.mixed_precision
    if precision == "fp16":
        # Accelerate would report fp16 and compute in fp32.
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler("cpu")
    if precision != "no" and not is_native(precision):
        warn(
            f"this CPU has no {precision} instructions, so {precision} runs many times slower than fp32. "
            "For fp32, add --precision fp32, or give the launcher --mixed_precision no"
        )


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
