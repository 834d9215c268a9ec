"""The ways to ask a run to stop: signals, a stop file, a time limit, and the death of its launcher."""

import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from trainer.config import seconds
from trainer.errors import Stopped
from trainer.process.host import owns_the_process
from trainer.process.launcher import read_launch
from trainer.process.signals import Interrupted, Listener, name_of

_DEATH = "the launcher's death"
BY_THE_LAUNCHER = ("SIGTERM", _DEATH)
"""torchrun ends its processes with SIGTERM when a machine joins or fails. After these, a restart goes on."""
_ORPHAN_GRACE_SECONDS = 10
_POLL_SECONDS = 0.05


class StoppedAtTheEnd(Stopped):
    """The signal came too late to stop the run, and is meant for whatever the program would do next."""


class StopRequests:
    """This process's own view. The run agrees on it with the other processes once a step."""

    def __init__(self, stop_file: Path, time_limit: str | None, is_main: bool, alone: bool) -> None:
        self._stop_file, self._is_main, self._alone = stop_file, is_main, alone
        self._deadline = None if time_limit is None else time.monotonic() + seconds(time_limit, "time_limit")
        self._reason: str | None = None
        self._next_poll = 0.0
        self._closed = threading.Event()
        self._listener = Listener(self._on_signal)
        self.training = False
        """Before training there is nothing to save, so a signal need not wait for the end of a step."""
        self.is_answered = self.is_clearing_up = False
        self._programs_error: BaseException | None = None

    def __enter__(self) -> Self:
        self._listener.__enter__()
        if (launcher := read_launch().launcher) is not None:
            threading.Thread(
                target=self._watch_the_launcher, args=(launcher,), name="launcher watch", daemon=True
            ).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._listener.__exit__()
        if self._programs_error:
            raise self._programs_error

    def reason(self, is_stalled: bool = False) -> str | None:
        """The main process looks for the stop file. In a stall all do, since it may be the one that stands still."""
        if self._reason is None and ((now := time.monotonic()) >= self._next_poll or is_stalled):
            self._next_poll = now + _POLL_SECONDS
            if number := self._listener.first():
                self._reason = name_of(number)
            elif self._deadline is not None and now >= self._deadline:
                self._reason = "--time-limit"
            elif (self._is_main or is_stalled) and os.path.exists(self._stop_file):
                self._reason = "the stop file"
        return self._reason

    def before_training(self) -> Stopped | None:
        """If a signal has come by then, whoever caught what its handler raised."""
        return None if self.training or not (number := self._listener.first()) else _before_training(number)

    def unanswered(self) -> Stopped | None:
        if self.is_answered or not (number := self._listener.first()):
            return None
        return StoppedAtTheEnd(f"stopped by {name_of(number)} after the run's last step. All its work is saved")

    def pass_on_if_unanswered(self) -> None:
        """Once closed, for a loop that has left early: the signal does what it would have done without us."""
        if not self.is_answered and (number := self._listener.first()) and not self._listener.programs_handler(number):
            signal.raise_signal(number)

    def _on_signal(self, number: int, frame: Any) -> None:
        self._reason = self._reason or name_of(number)
        has_work_to_save = self.training or self.is_clearing_up
        try:
            if handler := self._listener.programs_handler(number):
                handler(number, frame)
        except BaseException as error:
            if not has_work_to_save:
                raise
            self._programs_error = error  # such as its `sys.exit`, which waits for the checkpoint
        if not has_work_to_save and owns_the_process():
            raise Interrupted(_before_training(number))
        if number == signal.SIGINT and not has_work_to_save and not handler:
            raise KeyboardInterrupt  # as Python would
        if number == signal.SIGINT and has_work_to_save:
            self._let_a_second_ctrl_c_through(handler)

    def _let_a_second_ctrl_c_through(self, programs_handler: Any) -> None:
        # A rank that waits for the others runs no Python handler, so the system must end it.
        by_the_system = owns_the_process() and not self._alone
        handler = signal.SIG_DFL if by_the_system else programs_handler or signal.default_int_handler
        self._listener.replace_handler(signal.SIGINT, handler)
        if self._is_main:
            with suppress(OSError):
                os.write(2, b"\nfinishing the step and saving; Ctrl-C again ends at once\n")

    def _watch_the_launcher(self, launcher: psutil.Process) -> None:
        """A launcher that is killed takes no one with it. Save if that is quick, and go."""
        while not self._closed.wait(0.5):
            with suppress(psutil.NoSuchProcess):
                if launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE:
                    continue
            self._reason = self._reason or _DEATH
            if owns_the_process() and not (self.training and self._closed.wait(_ORPHAN_GRACE_SECONDS)):
                os._exit(Stopped.exit_code)


def _before_training(number: int) -> Stopped:
    return Stopped(f"stopped by {name_of(number)} before training began. Give the same command to go on")
