"""When a run takes its checkpoints, and what it notes in them.

A resume enters the loop at `run.continues`. So that is where a checkpoint is taken, whenever it was asked for: all that
the loop did in the step before is in it, and nothing of the next.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from typing import Any, Self

from trainer.checkpoint.checkpointer import Checkpointer
from trainer.checkpoint.named_state import NamedState
from trainer.checkpoint.reader import Checkpoint
from trainer.checkpoint.store import Store
from trainer.checkpoint.uploads import Uploads
from trainer.config import KEPT_CHECKPOINTS, settings
from trainer.errors import InputError, Stopped
from trainer.parallel.ranks import Ranks
from trainer.report.metrics import METRICS
from trainer.run.examination import Examination
from trainer.run.logger import RunLogger
from trainer.run.opening import OpenRun
from trainer.run.status import LoopStatus
from trainer.storage import disk
from trainer.storage.locations import Location
from trainer.training.best import Best
from trainer.training.loop_checks import LoopChecks


@contextmanager
def open_checkpointer(opened: OpenRun, state: NamedState) -> Iterator[Checkpointer]:
    folder, mirror = opened.folder, opened.mirror

    def on_saved() -> None:
        folder.saved_mark.touch()
        if mirror:
            mirror.stored.saved_mark.touch()
        with suppress(FileNotFoundError):  # the next start says that it was lost
            disk.flush(folder.path / METRICS)

    with ExitStack() as stack:
        store = Store(folder.checkpoints)
        if mirror:
            drafts = disk.scratch_for(folder.path / str(opened.ranks.rank), "uploads")
            channel = stack.enter_context(Ranks())
            uploads = Uploads(mirror.stored.checkpoints, drafts, mirror.lease, mirror.send_logs, channel)
            store = stack.enter_context(closing(uploads))
        yield stack.enter_context(Checkpointer(state, store, opened.setup.config.keep or KEPT_CHECKPOINTS, on_saved))


class Saver:
    def __init__(
        self,
        opened: OpenRun,
        checkpointer: Checkpointer,
        status: LoopStatus,
        logger: RunLogger,
        best: Best,
        checks: LoopChecks,
        examination: Examination,
    ) -> None:
        self._opened, self._config, self._checkpointer = opened, opened.setup.config, checkpointer
        self._status, self._logger, self._best, self._checks = status, logger, best, checks
        self._examination, self._saved_at = examination, time.monotonic()
        self._is_requested = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        """A loop may leave right after `run.save`, as by `sys.exit`."""
        left_on_purpose = error is None or isinstance(error, SystemExit | Stopped)
        if left_on_purpose and not self._status.is_in_a_step:
            self.save_if_requested()

    def resume(self) -> Checkpoint | None:
        folder, steps = self._opened.folder, self._config.steps or 0
        if (checkpoint := self._checkpointer.newest()) is None:
            if self._opened.resumes:
                raise InputError(
                    f"the run in {folder.path} had checkpoints, and none is left. Nothing was changed. "
                    "Put one back, or start anew with another --out"
                )
            with self._examination.resuming(None):
                return None
        if (step := checkpoint.state["step"]) > steps:
            raise InputError(
                f"the run is at step {step}, past the {steps} that {self._opened.length_flag} gives. Raise it"
            )
        with self._examination.resuming(checkpoint):
            self._checkpointer.load(checkpoint)
        self._status.step, self._status.evaluation_owed = step, checkpoint.state["evaluation_owed"]
        return checkpoint

    def restart_timer(self) -> None:
        self._saved_at = time.monotonic()

    def is_overdue(self) -> bool:
        return 0 < self._config.save_minutes * 60 <= time.monotonic() - self._saved_at

    def end_step(self) -> None:
        config = self._config
        saves_on_the_way = any(0 < every < (config.steps or 0) for every in (config.save_every, config.eval_every))
        if self._status.steps_since_start == 1 and config.background_save and saves_on_the_way:
            self._checkpointer.reserve_memory()
        self._checkpointer.raise_if_failed()
        self._opened.folder.verify()

    def request(self) -> None:
        self._is_requested = True

    def save_if_requested(self, *, or_interim: bool = False, wait: bool = False) -> None:
        """With `or_interim` the step is saved in any case, if only until the next checkpoint."""
        step, is_requested, self._is_requested = self._status.step, self._is_requested, False
        if not (is_requested or or_interim):
            return
        if is_requested:
            self.restart_timer()
        if step == self._checkpointer.saved_step:
            if is_requested:
                self._checkpointer.keep_the_last_one()
            return
        with self._logger.speed.paused():
            self._checks.before_a_checkpoint(step)
            self._opened.folder.verify()
            # Where nothing follows, the live state is written, which takes no second copy of it.
            in_background = self._config.background_save and not wait and step != self._config.steps
            self._checkpointer.save(
                step, self._notes(), in_background=in_background, best=self._best.step, is_interim=not is_requested
            )

    def save_and_wait(self) -> None:
        self.request()
        self.save_if_requested(wait=True)
        self._checkpointer.wait()

    def _notes(self) -> dict[str, Any]:
        step = self._status.step
        return {
            "evaluation_owed": self._status.evaluation_owed,
            "lines_of_this_step": self._logger.lines_of(step),
            "lines_before": self._logger.lines_before(step),
            "settings": settings(self._config),
            "witness": self._examination.witness(),
        }

    def final_state(self) -> AbstractContextManager[Location]:
        """A checkpoint to export from. What the loop did after its end goes into the model, and into no resume."""
        self.save_and_wait()
        self._checks.before_a_checkpoint(self._status.step)
        # An upload's size was checked, and a disk has had the whole of the last evaluation to spoil a file.
        return self._checkpointer.present_state(trusts_the_files=self._opened.mirror is not None)
