"""Where the run stands, and whether it is time to save or to stop. Every process has the same answers."""

import time
from contextlib import suppress
from typing import Literal

from trainer.config import Config
from trainer.errors import Stopped
from trainer.parallel.ranks import Ranks
from trainer.process import phases, progress
from trainer.process.stopping import BY_THE_LAUNCHER, StopRequests
from trainer.process.watchdog import Watched
from trainer.run.folder import RunFolder


class Clock:
    def __init__(self, config: Config, ranks: Ranks, requests: StopRequests) -> None:
        self._ranks, self._folder, self._save_seconds = ranks, RunFolder(config.out), config.save_minutes * 60
        self._requests = requests
        self._saved_at = time.monotonic()
        self.step = self.steps_since_start = 0
        self.place: Literal["before the loop", "top of a step", "in a step", "after a step"] = "before the loop"
        """A step has its top between `run.continues` and its batch, and ends at `run.advance`."""
        self.must_stop = self.wants_save = self.shipped_loop = self.awaits_a_batch = False
        self.evaluation_owed = False
        """A stop cut off this step's evaluation."""

    def start(self, shipped_loop: bool) -> None:
        """From here on there is work to save, so a signal no longer ends the process at once."""
        self._requests.training, self._saved_at, self.shipped_loop = True, time.monotonic(), shipped_loop

    def tick(self) -> int:
        self.step, self.steps_since_start = self.step + 1, self.steps_since_start + 1
        self.place = "after a step"
        overdue = 0 < self._save_seconds <= time.monotonic() - self._saved_at
        stops, saves = self._ranks.sum(self._requests.reason() is not None, overdue)
        self.must_stop, self.wants_save = stops > 0, saves > 0
        return self.step

    def agree_on_stop(self) -> bool:
        self.must_stop = self._ranks.sum(self._requests.reason() is not None)[0] > 0
        return self.must_stop

    def holds_everywhere(self, condition: bool) -> bool:
        return self._ranks.everywhere(condition)

    def saved(self) -> None:
        self._saved_at, self.wants_save = time.monotonic(), False

    @property
    def can_save_without_the_batch(self) -> bool:
        """Other processes cannot be called out of their step, and an edited loop may have changed something in it."""
        return self.shipped_loop and self._ranks.size == 1 and self.steps_since_start > 0

    def stopped(self) -> Stopped:
        """Mark the folder as stopped, and return the error that says so."""
        reasons = [reason for reason in self._ranks.gather(self._requests.reason()) if reason]
        own = [reason for reason in reasons if reason not in BY_THE_LAUNCHER]
        self._ranks.on_main(lambda: self._folder.mark_stopped(for_good=bool(own)))
        reason, self._requests.is_answered = (own or reasons)[0], True
        return Stopped(f"stopped at step {self.step} by {reason}, with a checkpoint. Give the same command to go on")


class WatchedRun(Watched):
    """The watchdog starts before the processes have a channel, and so before there is a clock."""

    def __init__(self, requests: StopRequests, folder: RunFolder, alone: bool) -> None:
        self._requests, self._folder, self._alone = requests, folder, alone
        self.clock: Clock | None = None

    def place(self) -> str:
        if self.clock is None or self.clock.place == "before the loop":
            return super().place()
        return f"in step {self.clock.step + 1}" if self.clock.place == "in a step" else f"after step {self.clock.step}"

    def usual_wait(self) -> str | None:
        if self.clock is None or self.clock.place != "in a step":
            return None
        if self.clock.awaits_a_batch:
            return "the next batch"
        return progress.THE_OTHERS if phases.current == "backward" and not self._alone else None

    def should_be_short(self) -> bool:
        """The first step may compile the model, or read a stream up to its place."""
        if (clock := self.clock) is None or not clock.steps_since_start:
            return False
        return clock.awaits_a_batch or (clock.shipped_loop and clock.place == "in a step")

    def stop_request(self) -> str | None:
        return self._requests.reason(is_stalled=True)

    def stops_at_once(self) -> Stopped | None:
        return self._requests.before_training()

    def can_be_cut_off(self) -> bool:
        return self.clock is not None and self.clock.awaits_a_batch and self.clock.can_save_without_the_batch

    def note_the_stop(self) -> None:
        with suppress(OSError):  # another rank may be doing the same
            if self._folder.config.exists():
                self._folder.mark_stopped(for_good=self.stop_request() not in BY_THE_LAUNCHER)
            self._folder.stop_file.unlink(missing_ok=True)
