"""What differs between kinds of device. All is asked of the device's own module, so CUDA is no special case."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch

from trainer.process.launcher import env_flag
from trainer.scoped import environment_defaults


def default_device() -> torch.device:
    """For work outside a run: the accelerator if there is one, unless the launcher was given `--cpu`."""
    found = None if env_flag("ACCELERATE_USE_CPU") else torch.accelerator.current_accelerator(check_available=True)
    return found or torch.device("cpu")


def cublas_workspace() -> AbstractContextManager[None]:
    """Deterministic products need it, and older torch reads it once. So it comes before any work on the GPU."""
    return environment_defaults(CUBLAS_WORKSPACE_CONFIG=":4096:8") if torch.cuda.is_available() else nullcontext()


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu, {torch.get_num_threads()} thread(s)"
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{device} ({name(device)})" if name else str(device)


def pins_memory(device: torch.device) -> bool:
    """Whether copies to and from the device are faster, and need no waiting, through pinned host memory."""
    return device.type not in ("cpu", "mps")


def peak_memory(device: torch.device) -> int:
    """Bytes: allocated on an accelerator, resident on a CPU."""
    module: Any = torch.get_device_module(device)
    if device.type == "mps":  # it keeps no peak, but holds on to what it has had
        return module.driver_allocated_memory()
    if device.type != "cpu":
        return module.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # where `getrusage` would go on with a larger parent's peak
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_memory(device: torch.device) -> int:
    """Bytes that this process could still allocate."""
    if device.type in ("cpu", "mps"):
        return int(psutil.virtual_memory().available) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    module: Any = torch.get_device_module(device)
    return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
