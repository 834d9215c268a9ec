"""An evaluation's place in the run: it is logged and counted once, and a stop may put it off until the resume."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trainer.errors import InputError, TrainerError
from trainer.messages import say
from trainer.run.clock import Clock
from trainer.run.logger import RunLogger
from trainer.run.saving import Saver
from trainer.training.evaluation import Evaluator
from trainer.training.step_log import StepLog


class Validation:
    def __init__(self, evaluator: Evaluator, clock: Clock, ledger: StepLog, logger: RunLogger, saver: Saver) -> None:
        self._evaluator, self._clock, self._step_log, self._logger, self._saver = (
            evaluator,
            clock,
            ledger,
            logger,
            saver,
        )

    def evaluate(self, step: int, may_be_put_off: bool) -> dict[str, float]:
        clock = self._clock
        may_be_put_off = clock.holds_everywhere(may_be_put_off)
        self._step_log.settle()
        with self._logger.speed.paused(), self._saving_if_it_fails(may_be_put_off):
            result = self._evaluator.evaluate(clock.agree_on_stop if may_be_put_off else lambda: False)
        clock.agree_on_stop()
        if result is None:
            clock.evaluation_owed = True
            return {}
        # A step counts once, also where the loop scores other weights too, or a resume repeats the lines before it.
        if step != self._evaluator.best.last_evaluated and (clock.place != "before the loop" or clock.step == 0):
            self._require_the_monitor(result.scores, may_be_put_off)
            clock.evaluation_owed = False
            self._logger.log(step, {**result.scores, **result.previews})
            clock.wants_save |= self._evaluator.best.update(step, result.scores)
        return result.scores

    @contextmanager
    def _saving_if_it_fails(self, may_be_put_off: bool) -> Iterator[None]:
        """A mistake in `metrics` shows only now. Several processes cannot save, since only one may have failed."""
        try:
            yield
        except Exception:
            if may_be_put_off and self._clock.can_save_without_the_batch:
                self._clock.evaluation_owed = True
                with suppress(TrainerError, OSError):  # the cause may be the disk
                    self._saver.save_and_wait()
                    say(f"the evaluation has failed. Step {self._clock.step} is saved, and a resume begins with it")
            raise

    def _require_the_monitor(self, scores: dict[str, float], may_be_put_off: bool) -> None:
        """The names of a task's metrics are known only now. The steps so far are kept where that is possible."""
        try:
            self._evaluator.best.require_among(scores)
        except InputError as error:
            if not may_be_put_off:
                raise
            self._clock.evaluation_owed = True
            self._saver.save_and_wait()
            raise InputError(f"{error} This step is saved: go on with another --monitor and --allow-change") from None
