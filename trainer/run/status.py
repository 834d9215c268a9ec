"""Where the loop is, for the checkpoints and for the watchdog."""

from contextlib import suppress
from dataclasses import dataclass

from trainer.errors import Stopped
from trainer.process import phases, progress
from trainer.process.stopping import BY_THE_LAUNCHER, StopRequests
from trainer.process.watchdog import WatchedWork
from trainer.run.folder import RunFolder


@dataclass
class LoopStatus:
    step: int = 0
    """The steps that are done."""
    steps_since_start: int = 0
    has_begun: bool = False
    """From the first `run.continues` on."""
    is_in_a_step: bool = False
    """From a step's first batch to its `run.advance`."""
    awaits_a_batch: bool = False
    evaluation_owed: bool = False
    """This step's evaluation is still to come, so a resume from its checkpoint begins with it."""


class WatchedRun(WatchedWork):
    def __init__(self, status: LoopStatus, requests: StopRequests, folder: RunFolder, alone: bool) -> None:
        self._status, self._requests, self._folder, self._alone = status, requests, folder, alone

    def position(self) -> str:
        status = self._status
        if not status.has_begun:
            return super().position()
        return (
            f"in step {status.step + 1}"
            if status.is_in_a_step or status.awaits_a_batch
            else f"after step {status.step}"
        )

    def usual_wait(self) -> str | None:
        if self._status.awaits_a_batch:
            return "the next batch"
        exchanges_gradients = self._status.is_in_a_step and phases.current == "backward" and not self._alone
        return progress.THE_OTHERS if exchanges_gradients else None

    def is_stepping(self) -> bool:
        status = self._status
        return status.steps_since_start > 0 and (status.is_in_a_step or status.awaits_a_batch)

    def should_be_short(self) -> bool:
        """For its first batch, a stream may have to be read up to its position."""
        return self._status.awaits_a_batch and self._status.steps_since_start > 0

    def stop_request(self) -> str | None:
        return self._requests.reason(is_stalled=True)

    def stop_before_training(self) -> Stopped | None:
        return self._requests.before_training()

    def saves_if_interrupted(self) -> bool:
        """Other ranks could not be called out of their own waits."""
        return self.should_be_short() and not self._status.is_in_a_step and self._alone

    def record_the_stop(self) -> None:
        with suppress(OSError):  # another rank may be doing the same
            if self._folder.config.exists():
                self._folder.mark_stopped(for_good=self.stop_request() not in BY_THE_LAUNCHER)
            self._folder.stop_file.unlink(missing_ok=True)
