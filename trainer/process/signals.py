"""Signals that no other code can swallow. This module does not import torch.

Python runs a signal's handler only between two lines of the main thread, any library may replace that handler, and any
`except` may catch what it raises. The wakeup descriptor has none of these limits, so each signal is also read there.
"""

import os
import select
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Self

from trainer.errors import TrainerError

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]
Handler = Callable[[int, Any], None]
_listeners: list["Listener"] = []


class Interrupted(BaseException):
    """Raised at any line of the main thread, past every `except Exception`. The run then raises its `reason`."""

    def __init__(self, reason: TrainerError) -> None:
        super().__init__(str(reason))
        self.reason = reason


def name_of(number: int) -> str:
    return "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name


def on_the_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Listener:
    """Takes the stop signals while it is open, but for those that the program ignores.

    Off the main thread it hears none.
    """

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._former: dict[int, Any] = {}
        self._replacements: list[Any] = []
        self._former_descriptor = self._programs_descriptor = -1
        self._arrivals, self._wakeup = socket.socketpair()
        self._first: int | None = None

    def __enter__(self) -> Self:
        for end in (self._arrivals, self._wakeup):
            end.setblocking(False)
        if on_the_main_thread():
            _restore_in_forked_children()
            _listeners.append(self)
            self._former_descriptor = signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
            self._programs_descriptor = _listeners[0]._former_descriptor
            taken = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
            self._former = {number: signal.signal(number, self._on_signal) for number in taken}
        return self

    def __exit__(self, *_: object) -> None:
        self.restore_handlers()
        self.first()
        self._arrivals.close()
        self._wakeup.close()

    def _on_signal(self, number: int, frame: Any) -> None:
        self._first = self._first or number
        self._handler(number, frame)

    def programs_handler(self, number: int) -> Handler | None:
        """The one that the program had set before any listener. Python's own for Ctrl-C does not count."""
        handler = self._former.get(number)
        if isinstance(outer := getattr(handler, "__self__", None), Listener):
            return outer.programs_handler(number)
        return handler if callable(handler) and handler is not signal.default_int_handler else None

    def replace_handler(self, number: int, handler: Any) -> None:
        """Until the listener closes."""
        self._replacements.append(handler)
        signal.signal(number, handler)

    def restore_handlers(self) -> None:
        """A handler that the program has set meanwhile stays."""
        if self in _listeners:
            _listeners.remove(self)
            for number, handler in self._former.items():
                if signal.getsignal(number) in (self._on_signal, *self._replacements):
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
            signal.set_wakeup_fd(self._former_descriptor)

    def first(self, wait: float = 0) -> int | None:
        """The first stop signal that has arrived. Any thread may ask."""
        with suppress(OSError, ValueError):  # nothing has come, or the listener is closed
            if wait:
                select.select([self._arrivals], [], [], wait)
            for number in (arrived := self._arrivals.recv(4096)):
                self._first = self._first or (number if self._is_a_stop(number) else None)
            if self._programs_descriptor != -1:  # asyncio hears of every signal there
                os.write(self._programs_descriptor, arrived)
        return self._first

    def _is_a_stop(self, number: int) -> bool:
        """A program may take SIGUSR1 for a purpose of its own."""
        is_ours = number in STOP_SIGNALS and signal.getsignal(number) == self._on_signal
        return is_ours or number in (signal.SIGTERM, signal.SIGINT)


@cache
def _restore_in_forked_children() -> None:
    """A pool ends its processes with SIGTERM, which is no request to the run."""

    def restore() -> None:
        for listener in _listeners[::-1]:
            listener.restore_handlers()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=restore)
