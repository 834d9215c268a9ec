"""Whose process this is. This module does not import torch.

`trainer.main` and the `trainer` command own theirs, and may tune its allocator, interrupt its main thread and end it.
Everything else is a guest in the user's program, and puts back what it changes.
"""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from trainer.messages import say
from trainer.scoped import setting

_process = SimpleNamespace(is_owned=False)
_one_run_at_a_time = threading.RLock()
# Outside any `restoring` block, a change lasts as long as the process.
_UNTIL_EXIT = ExitStack()
_to_restore: ContextVar[ExitStack] = ContextVar("to restore", default=_UNTIL_EXIT)


def owning_the_process() -> AbstractContextManager[None]:
    return setting(_process, "is_owned", True)


def owns_the_process() -> bool:
    return bool(_process.is_owned)


@contextmanager
def in_turn() -> Iterator[None]:
    """The random generators and Accelerate's state are global, so runs in several threads take turns."""
    if not _one_run_at_a_time.acquire(timeout=1):
        say("waiting for the run in another thread to end")
        _one_run_at_a_time.acquire()
    try:
        yield
    finally:
        _one_run_at_a_time.release()


@contextmanager
def restoring() -> Iterator[None]:
    """The end of this block is the end that the functions below speak of."""
    with ExitStack() as stack:
        stack.callback(_to_restore.reset, _to_restore.set(stack))
        yield


def until_the_end(change: AbstractContextManager[Any]) -> None:
    _to_restore.get().enter_context(change)


def at_the_end(undo: Callable[..., Any], *arguments: Any) -> None:
    _to_restore.get().callback(undo, *arguments)


def quiet_logger(name: str) -> None:
    """Until the end, it logs errors only."""
    if (logger := logging.getLogger(name)).level != logging.ERROR:
        at_the_end(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)


def filter_warnings(action: Any, message: str, category: type[Warning] = Warning) -> None:
    """Until the end. `catch_warnings` would also undo the filters that the user adds meanwhile."""
    before = list(warnings.filters)
    warnings.filterwarnings(action, message, category)
    if (added := warnings.filters[0]) not in before:
        at_the_end(_remove_filter, added)


def _remove_filter(entry: Any) -> None:
    with suppress(ValueError):
        warnings.filters.remove(entry)  # type: ignore[attr-defined]
