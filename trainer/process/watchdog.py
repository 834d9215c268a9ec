"""A thread that notices when a run stands still, and names the cause. In a process that is ours it also ends the run.

Computing and moving bytes count as progress, so long work is never taken for a stall. The exception is loading a
batch, where they would hide an endless loop.
"""

import math
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import torch.distributed as dist

from trainer.config import Config, seconds
from trainer.errors import Stopped, TrainerError
from trainer.messages import write_line
from trainer.process import progress, stall_report
from trainer.process.activity import Activity
from trainer.process.heartbeat import Heartbeat, Sign
from trainer.process.host import owns_the_process
from trainer.process.signals import Interrupted, on_the_main_thread

TICK_SECONDS = 0.2
NOTICE_SECONDS = 30.0
STOP_SECONDS = 15.0
"""With torchrun's 30 seconds to end, that leaves time to say why."""
CUT_SECONDS = 2.0
EXIT_SECONDS = 10.0
_INTERRUPT_SIGNAL = getattr(signal, "SIGURG", None)  # it does no harm where nobody handles it


class WatchedWork:
    """What the watchdog asks of the work that it watches. These answers suit the start of a job."""

    def position(self) -> str:
        return "at its start"

    def usual_wait(self) -> str | None:
        return None

    def is_stepping(self) -> bool:
        return False

    def should_be_short(self) -> bool:
        return False

    def stop_request(self) -> str | None:
        return None

    def stop_before_training(self) -> Stopped | None:
        return None

    def saves_if_interrupted(self) -> bool:
        return False

    def record_the_stop(self) -> None:
        pass


class Watchdog:
    def __init__(self, config: Config, work: WatchedWork) -> None:
        self._work, self._given, self._run_thread = work, config.stall_timeout, threading.get_ident()
        self._timeout = seconds(config.stall_timeout or 0, "stall_timeout") or math.inf
        self._may_end_the_run = owns_the_process()
        self._activity, self._heartbeat = Activity(), None
        if dist.is_initialized() and dist.get_world_size() > 1:
            self._heartbeat = Heartbeat(min(2, self._timeout / 8), self._status)
        self._ticks, self._unseen_ticks = progress.ticks, progress.unseen_ticks
        # Seconds are counted in ticks, so that a job which was suspended as a whole has not stalled.
        self._since_own_tick = self._without_progress = self._idle = self._longest_idle = 0.0
        self._notices, self._has_shown_stacks = 0, False
        self._wanted: tuple[TrainerError, Callable[[], bool]] | None = None
        self.interruption: Interrupted | None = None
        """The last one that was raised. Other code may have caught it."""
        self.is_clearing_up = False
        self._former_handler: Any = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> Self:
        if _INTERRUPT_SIGNAL and self._may_end_the_run and on_the_main_thread():
            self._former_handler = signal.signal(_INTERRUPT_SIGNAL, self._raise_interruption) or signal.SIG_DFL
        self._thread.start()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self.is_clearing_up = True
        self._closed.set()
        self._thread.join(1)
        if self._heartbeat:
            self._heartbeat.close()
        if _INTERRUPT_SIGNAL and self._former_handler is not None:
            signal.signal(_INTERRUPT_SIGNAL, self._former_handler)

    def _watch(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            self._count_a_tick()
            if (stop := self._work.stop_before_training()) and self._may_end_the_run:
                self._end(stop)
            elif self._since_own_tick >= 1:
                self._judge()

    def _has_ticked(self) -> bool:
        before, self._ticks = self._ticks, progress.ticks
        return self._ticks != before

    def _count_a_tick(self) -> None:
        signs: set[Sign] = set()
        self._since_own_tick += TICK_SECONDS
        if self._has_ticked() or stall_report.is_in_a_debugger(self._run_thread):
            signs, self._since_own_tick = {"progress"}, 0
            self._activity.forget()
        elif self._activity.is_busy():
            signs = {"activity"} if self._work.should_be_short() else {"progress"}
        elif _is_flushing() or self._unseen_ticks != progress.unseen_ticks:
            signs, self._unseen_ticks = {"activity"}, progress.unseen_ticks
        signs = self._heartbeat.exchange(signs) if self._heartbeat else signs
        if signs and self._work.is_stepping():
            self._longest_idle = max(self._longest_idle, self._idle)
        self._idle = 0 if signs else self._idle + TICK_SECONDS
        self._without_progress += TICK_SECONDS
        if "progress" in signs:
            self._without_progress, self._notices, self._has_shown_stacks = 0, 0, False

    def _judge(self) -> None:
        work = self._work
        request = work.stop_request() if self._may_end_the_run else None
        usual = 2 * self._longest_idle  # a run whose steps wait for long is given as long again
        if request and work.saves_if_interrupted() and self._since_own_tick >= CUT_SECONDS:
            self._interrupt(Stopped(f"stopped by {request}"), work.saves_if_interrupted)
        if request and self._idle >= max(STOP_SECONDS, usual):
            work.record_the_stop()
            self._give_up(Stopped, f"stopped by {request} {work.position()}, where the run had stalled")
        elif self._without_progress >= self._timeout and not self._has_shown_stacks:
            self._give_up(TrainerError, f"the run has stalled {work.position()}, for --stall-timeout {self._given}")
        elif self._idle >= min(max(NOTICE_SECONDS, usual), self._timeout / 3) * 4**self._notices or (
            not self._notices and self._without_progress >= min(self._timeout / 3, 20 * NOTICE_SECONDS)
        ):
            self._give_notice()

    def _status(self) -> stall_report.Status:
        status = stall_report.own_status(self._run_thread, self._work.usual_wait())
        self._activity.forget()  # reading the stacks' source files is no progress
        return status

    def _report(self, occasion: str) -> tuple[str, str] | None:
        """A sentence and the stacks; None if another rank tells."""
        if self._heartbeat is None:
            status = self._status()
            return f"it {status.state}", status.stacks
        statuses = self._heartbeat.ask(occasion)
        return stall_report.summary_of(statuses) if statuses else None

    def _give_notice(self) -> None:
        self._notices += 1
        if report := self._report(f"notice {self._notices}"):
            ends = self._may_end_the_run and self._timeout < math.inf
            limit = f" It ends after {self._given} of this (--stall-timeout)." if ends else ""
            waited = f"the run has stood still for {self._without_progress:.0f} s {self._work.position()}"
            write_line(f"warning: {waited}: {report[0]}.{limit}", sys.stderr)

    def _give_up(self, kind: type[TrainerError], what: str) -> None:
        if report := self._report("the end"):
            write_line(f"the stacks of the stalled run, innermost call last:\n{report[1]}", sys.stderr)
        else:
            self._closed.wait(EXIT_SECONDS / 2 + 2)  # the rank that tells needs this one's answer
        stall_report.print_the_workers_stacks()
        self._has_shown_stacks = True
        self._activity.forget()
        cause = report[0] if report else "another rank names the cause"
        if self._may_end_the_run:
            first = (
                "Give the same command" if kind is Stopped else "Remove the cause or raise that, and give the command"
            )
            self._end(kind(f"{what}: {cause}. {first} again, which goes on from the newest checkpoint, if any"))
        elif report:
            write_line(f"warning: {what}: {cause}. It waits on, since only trainer.main ends a process", sys.stderr)

    def _interrupt(self, reason: TrainerError, only_if: Callable[[], bool] = lambda: True) -> None:
        self._wanted = reason, only_if
        if _INTERRUPT_SIGNAL and self._former_handler is not None:
            signal.pthread_kill(self._run_thread, _INTERRUPT_SIGNAL)

    def _raise_interruption(self, _number: int, _frame: Any) -> None:
        wanted, self._wanted = self._wanted, None
        # Python is already on its way out if an interruption is being handled.
        if wanted and wanted[1]() and not self.is_clearing_up and not _is_being_interrupted():
            self.interruption = Interrupted(wanted[0])
            raise self.interruption

    def _end(self, reason: TrainerError) -> None:
        """By an exception if the main thread takes one. Inside a collective it does not."""
        waited = 0.0
        # A script may be run from a notebook, where leaving the process would cost the user everything else in it.
        while waited < (EXIT_SECONDS if self._heartbeat is None else 2) or _is_interactive():
            self._interrupt(reason)
            if self._closed.wait(1):
                return
            is_moving = self._has_ticked() or (_is_flushing() and self._without_progress < self._timeout)
            self._without_progress += 1
            is_saving = not {progress.A_CHECKPOINT, progress.THE_DISK}.isdisjoint(progress.waits().values())
            waited = 0 if is_moving and is_saving else waited + 1
        write_line(str(reason) if isinstance(reason, Stopped) else f"error: {reason}", sys.stderr)
        stall_report.kill_the_workers()
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(reason.exit_code)


def _is_flushing() -> bool:
    """The system may take minutes over a large checkpoint while this process does nothing. A stop waits for that."""
    return progress.THE_DISK in progress.waits().values()


def _is_being_interrupted() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, Interrupted):
        error = error.__context__
    return error is not None


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules
