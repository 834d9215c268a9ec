"""The loop's one handle on all that surrounds its arithmetic. The work is done by the parts that it names."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any, Self

from accelerate import Accelerator
from torch import nn

from trainer import phases
from trainer.backends.ranks import Ranks
from trainer.config import Config
from trainer.data.batches import Batches
from trainer.run.clock import Clock
from trainer.run.failures import clear_up
from trainer.run.final_model import finish
from trainer.run.logbook import Logbook
from trainer.run.opening import open_run
from trainer.run.saving import Saver
from trainer.seeding import derive, seed_globals
from trainer.task import Build, Result, Task
from trainer.training.evaluation import Evaluator
from trainer.training.learner import Learner


class Run:
    """A context manager that locks the run folder and builds the task. Every process calls every method."""

    task: Task
    config: Config
    """With `steps`, `warmup`, `micro_batch_size` and `grad_accum` resolved to numbers."""
    batches: Iterator[tuple[Iterator[tuple[int, Any]], int]]
    """`next` gives this process's (index in the global batch, micro-batch) pairs, and the global batch's count."""

    def __init__(self, accelerator: Accelerator, build: Build | Task, config: Config) -> None:
        self._cleanup = ExitStack()
        try:
            ranks, enter = Ranks(), self._cleanup.enter_context
            self._clock = enter(closing(Clock(config, ranks)))
            self._opened = opened = enter(open_run(accelerator, build, config, ranks))
            self.task, self.config = opened.setup.task, opened.setup.config
            self._learner = enter(closing(Learner(accelerator, self.task, self.config)))
            self._data = enter(closing(Batches(self.task, opened.setup.train, self.config, ranks, accelerator.device)))
            self.batches = iter(self._next_batch, None)
            self._evaluator = enter(closing(Evaluator(opened.setup, opened.data["val"], self._learner, ranks)))
            self._logbook = enter(closing(Logbook(opened, self._learner, self._data)))
            parts = {"data": self._data, "ledger": self._learner.ledger, "best": self._evaluator.best}
            self._saver = enter(Saver(opened, self._clock, self._learner, parts))
        except BaseException as error:
            clear_up(self._cleanup, config, error)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        clear_up(self._cleanup, self.config, error)

    def restore(self, model: nn.Module, optimizer: Any, **extras: Any) -> int:
        """Load the newest sound checkpoint, if there is one, and return the steps done. `extras` are saved too."""
        self._learner.attach(model, optimizer)
        self._logbook.announce()
        self._saver.restore(extras)
        if not self._opened.finished:
            self._logbook.begin(self._clock.step, self._clock.evaluation_owed)
            self._clock.start()
        return self._clock.step

    def continues(self, step: int) -> bool:
        """Whether another step follows. If a stop was asked for, it saves and raises Stopped."""
        clock = self._clock
        if clock.evaluation_owed and not clock.must_stop:
            self.evaluate(step)
        over = self._opened.finished or step >= (self.config.steps or 0) or self._evaluator.best.out_of_patience
        if clock.must_stop and (clock.evaluation_owed or not over):
            self._saver.save(wait=True)
            raise clock.stopped()
        return not over

    def _next_batch(self) -> tuple[Iterator[tuple[int, Any]], int]:
        phases.enter("data")
        return next(self._data)

    def seed(self, step: int, index: int) -> None:
        """Seed torch, NumPy and `random` for the micro-batch that has this index in the step's global batch."""
        phases.enter("forward")
        seed_globals(derive(self.config.seed, "step", step, index), self._opened.accelerator.device)

    def add(self, sums: Mapping[str, Any]) -> None:
        """Count one micro-batch's sums towards the step."""
        phases.enter("optimizer")
        self._learner.guard.add(sums)

    def guard(self, grad_norm: Any) -> bool:
        """Whether to call `optimizer.step`. If anything is not finite, the weights and buffers stay as they were."""
        return self._learner.guard.judge(grad_norm)

    def advance(self, count: int) -> int:
        """Close the step, and return the number of steps done."""
        phases.enter("other")
        step = self._clock.tick()
        self._learner.end_step(step, count)
        self._logbook.end_step(step, count)
        if self._clock.steps_since_start == 1:
            self._evaluator.expect_monitor_among(self._learner.guard.names)
        self._saver.end_step()
        return step

    def due(self, step: int, every: int) -> bool:
        """True every `every` steps, and at the last one."""
        return step == self.config.steps or (every > 0 and step % every == 0)

    @property
    def wants_save(self) -> bool:
        """Whether this step is a new best, or `save_minutes` have passed."""
        return self._clock.wants_save

    def log(self, step: int, values: Mapping[str, Any] | None = None) -> None:
        """Log the means since the last call, and `values`: numbers, texts and PIL images, by tag."""
        self._logbook.log_means(step, values or {})

    def evaluate(self, step: int) -> dict[str, float]:
        """Score the validation data and log it. Empty if there is none, or if a stop put it off until the resume."""
        with self._logbook.speed.paused():
            result = self._evaluator.evaluate(step, self._clock.agree_on_stop)
        self._clock.evaluation_owed = result is None
        if result is None:
            return {}
        self._logbook.log(step, result.scores | result.previews)
        self._clock.wants_save |= result.is_best
        return result.scores

    def save(self, step: int) -> None:
        """Write a checkpoint. Training waits only for the copy, unless `background_save` is off."""
        with self._logbook.speed.paused():
            self._saver.save()

    def finish(self, step: int) -> Result:
        """Write `model/`, and leave the task's model with the same weights."""
        if not self._opened.finished:
            self._saver.save(wait=True)
            self._logbook.end()
        return finish(self._opened, step, self._evaluator.best, self._learner)
