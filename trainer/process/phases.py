"""The run says which phase of a step it enters, and a tool such as --profile may listen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from trainer.process import progress

Phase = Literal["data", "forward", "backward", "optimizer", "other"]
current: Phase = "other"
_listeners: list[Callable[[Phase], None]] = []


def enter(phase: Phase) -> None:
    global current
    current = phase
    progress.made()
    for listener in _listeners:
        listener(phase)


@contextmanager
def listening(listener: Callable[[Phase], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
