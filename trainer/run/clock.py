"""Where the run stands, and whether it is time to save or to stop. Every process has the same answers."""

import time
from typing import Literal

from trainer.backends.ranks import Ranks
from trainer.config import Config
from trainer.errors import Stopped
from trainer.run.folder import RunFolder
from trainer.run.stopping import BY_THE_LAUNCHER, StopRequests


class Clock:
    def __init__(self, config: Config, ranks: Ranks) -> None:
        self._ranks, self._folder, self._save_seconds = ranks, RunFolder(config.out), config.save_minutes * 60
        stop_file = self._folder.stop_file if ranks.is_main else None
        self._requests = StopRequests(stop_file, config.time_limit, alone=ranks.size == 1)
        self._saved_at = time.monotonic()
        self.step = self.steps_since_start = 0
        self.place: Literal["before the loop", "top of a step", "in a step", "after a step"] = "before the loop"
        """A step has its top between `run.continues` and its batch, and ends at `run.advance`."""
        self.must_stop = self.wants_save = self.shipped_loop = False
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

    def stopped(self) -> Stopped:
        """Mark the folder as stopped, and return the error that says so."""
        reasons = [reason for reason in self._ranks.gather(self._requests.reason()) if reason]
        own = [reason for reason in reasons if reason not in BY_THE_LAUNCHER]
        self._ranks.on_main(lambda: self._folder.mark_stopped(for_good=bool(own)))
        reason = (own or reasons)[0]
        return Stopped(f"stopped at step {self.step} by {reason}, with a checkpoint. Give the same command to go on")

    def close(self) -> None:
        self._requests.close()
