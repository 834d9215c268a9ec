"""The ways to ask a run to stop: signals, a stop file, a time limit, and the death of its launcher."""

import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from trainer.backends.launcher import read_launch
from trainer.config import seconds
from trainer.data.workers import STOP_SIGNALS
from trainer.errors import Stopped

_DEATH = "the launcher's death"
BY_THE_LAUNCHER = ("SIGTERM", _DEATH)
"""torchrun ends its processes with SIGTERM when a machine joins or fails. After these, a restart goes on."""
_ORPHAN_GRACE_SECONDS = 10
_STOP_FILE_INTERVAL_SECONDS = 0.05


class StopRequests:
    """This process's own view. The run agrees on it with the other processes once a step."""

    def __init__(self, stop_file: Path | None, time_limit: str | None, alone: bool) -> None:
        self._stop_file, self._alone = stop_file, alone
        self._deadline = None if time_limit is None else time.monotonic() + seconds(time_limit)
        self._reason: str | None = None
        self._next_look = 0.0
        self._closed = threading.Event()
        self.training = False
        """Before training there is nothing to save, so a signal ends the process there and then."""
        self._handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}
        if (launcher := read_launch().launcher) is not None:
            threading.Thread(target=self._watch, args=(launcher,), name="launcher watch", daemon=True).start()

    def reason(self) -> str | None:
        if self._reason is None and (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _STOP_FILE_INTERVAL_SECONDS
            if self._deadline is not None and now >= self._deadline:
                self._reason = "--time-limit"
            elif self._stop_file is not None and self._stop_file.exists():
                self._reason = "the stop file"
        return self._reason

    def close(self) -> None:
        self._closed.set()
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int, _frame: Any) -> None:
        name = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        if not self.training:
            raise Stopped(f"stopped by {name} before training began. Give the same command to go on")
        self._reason = self._reason or name
        if number == signal.SIGINT:
            # A rank that waits for the others runs no Python handler, so the system must end it.
            signal.signal(signal.SIGINT, signal.default_int_handler if self._alone else signal.SIG_DFL)
            if self._stop_file is not None:
                try:
                    os.write(2, b"\nfinishing the step and saving; Ctrl-C again ends at once\n")
                except OSError:
                    return

    def _watch(self, launcher: psutil.Process) -> None:
        """A launcher that is killed takes no one with it. Save if that is quick, and go."""
        while not self._closed.wait(0.1):
            try:
                if launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE:
                    continue
            except psutil.NoSuchProcess:
                pass
            self._reason = self._reason or _DEATH
            if not self.training or not self._closed.wait(_ORPHAN_GRACE_SECONDS):
                os._exit(Stopped.exit_code)
