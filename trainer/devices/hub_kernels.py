"""On a GPU, `transformers` by default fetches and runs kernels from the Hub, from a model's next change of mode on.

That is remote code, and a resumed run would begin with other kernels than the stopped one ended with. So they are off,
unless the user has set transformers' own switch, USE_HUB_KERNELS.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import nn

from trainer.private.tensors import outside_dispatch_modes
from trainer.process.host import quiet_logger
from trainer.scoped import environment_defaults, replaced

_SWITCH = "USE_HUB_KERNELS"


def unless_asked_for() -> AbstractContextManager[None]:
    """For loading models."""
    return environment_defaults(**{_SWITCH: "NO"})


def import_bitsandbytes() -> None:
    """If it is installed. On some CPUs its import alone fetches and runs a kernel, and peft imports it."""
    if (
        os.environ.get(_SWITCH, "NO") != "NO"
        or "bitsandbytes" in sys.modules
        or not (find_spec("bitsandbytes") and find_spec("kernels"))
    ):
        return

    def refuse(*_: Any, **__: Any) -> None:
        raise ImportError("kernels from the Hub were not asked for")

    quiet_logger("bitsandbytes.backends.cpu.ops")
    with outside_dispatch_modes(), replaced(import_module("kernels"), "get_kernel", refuse):
        import_module("bitsandbytes")


def _users(models: Iterable[nn.Module]) -> Iterator[Any]:
    for module in (module for model in models for module in model.modules()):
        if hasattr(type(module), "set_use_kernels") and module.use_kernels:
            yield module


def drop_unless_asked_for(models: Iterable[nn.Module]) -> None:
    """For models that were loaded before the run began."""
    for module in _users(models) if _SWITCH not in os.environ else ():
        module.set_use_kernels(False)


def choose_for_the_device(models: Iterable[nn.Module]) -> None:
    """Those that were asked for serve from the first step on."""
    for module in _users(models):
        module.set_use_kernels(True)
