"""The loop's one handle on all that surrounds its arithmetic. The work is done by the parts that it names."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any, Self

from accelerate import Accelerator
from torch import nn

from trainer.config import Config
from trainer.data.batches import Batches
from trainer.errors import Stopped
from trainer.parallel import same_bits
from trainer.parallel.accelerator import strategy_of
from trainer.parallel.ranks import Ranks
from trainer.process import phases
from trainer.process.signals import Interrupted
from trainer.process.stopping import StopRequests
from trainer.process.watchdog import Watchdog
from trainer.run.clock import Clock, WatchedRun
from trainer.run.failures import clear_up
from trainer.run.final_model import load_final_model, result_of, write_final_model
from trainer.run.folder import RunFolder
from trainer.run.known_loop import called_by_the_shipped_loop
from trainer.run.logger import RunLogger
from trainer.run.opening import open_run
from trainer.run.saving import Saver, open_writer
from trainer.run.state import RunState
from trainer.run.tuning import tune
from trainer.run.validation import Validation
from trainer.run.warm_start import warm_start_others
from trainer.seeding import derive, seed_globals
from trainer.speed.compiling import Compiler, launcher_compiles
from trainer.speed.determinism import chosen_kernels
from trainer.storage.locations import place
from trainer.task import Build, Result, Task
from trainer.training.evaluation import Evaluator
from trainer.training.fast_paths import FastPaths
from trainer.training.guard import Guard
from trainer.training.learners import Learners
from trainer.training.loop_checks import LoopChecks
from trainer.training.schedulers import refuse_changed_rate
from trainer.training.step_log import StepLog


class Run:
    """A context manager that locks the run folder and builds the task. Every process calls every method."""

    task: Task
    """What `build` returned."""
    config: Config
    """With `steps`, `warmup`, `micro_batch_size` and `grad_accum` resolved to numbers."""

    def __init__(self, accelerator: Accelerator, build: Build | Task, config: Config) -> None:
        self._cleanup, self._device = ExitStack(), accelerator.device
        folder, alone = RunFolder(config.out), accelerator.num_processes == 1
        self._requests = StopRequests(folder.stop_file, config.time_limit, accelerator.is_main_process, alone)
        self._watchdog = Watchdog(config, watched := WatchedRun(self._requests, folder, alone))
        try:
            enter = self._cleanup.enter_context
            enter(self._requests)
            enter(self._watchdog)
            if config.same_bits:
                same_bits.refuse_the_launch(strategy_of(accelerator), config.compile or launcher_compiles(accelerator))
                enter(same_bits.on_one_thread())
            ranks = enter(Ranks())
            self._clock = watched.clock = Clock(config, ranks, self._requests)
            self._opened = opened = enter(open_run(accelerator, build, config, ranks))
            self._require_no_stop()
            self.task, self.config = opened.setup.task, opened.setup.config
            enter(chosen_kernels(self.config, accelerator.device))
            compiler = enter(closing(Compiler(accelerator)))
            self._learners = learners = enter(closing(Learners(accelerator, self.task, self.config, ranks)))
            learners.models.first.may_reuse_gradients = is_shipped = called_by_the_shipped_loop()
            learners.models.first.is_about_to_resume = is_shipped and opened.resumes
            learners.models.first.uses_every_parameter = opened.setup.traits.uses_every_parameter
            self._fast_paths = FastPaths(opened.setup, learners, compiler, ranks)
            self._guard = enter(closing(Guard(learners)))
            self._step_log = StepLog(self.config.max_bad_steps, ranks)
            self._watch = LoopChecks(learners, self._step_log, self.config.steps, ranks)
            self._data = enter(closing(Batches(self.task, opened.setup.train, self.config, ranks, accelerator.device)))
            self._evaluator = enter(closing(Evaluator(opened.setup, opened.data["val"], learners, ranks)))
            self._logger = enter(RunLogger(opened, learners, self._step_log, self._data, self._fast_paths))
            parts = {"data": self._data, "ledger": self._step_log, "best": self._evaluator.best}
            self._state = RunState(opened, self._clock, learners, self._logger, parts)
            writer = enter(open_writer(opened))
            self._saver = enter(Saver(opened, self._clock, self._state, self._evaluator.best, self._watch, writer))
            self._validation = Validation(self._evaluator, self._clock, self._step_log, self._logger, self._saver)
        except BaseException as error:
            self._clear_up(config, error)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self._clear_up(self.config, error)
        if error is None and (stop := self._requests.unanswered()):
            raise stop

    def _clear_up(self, config: Config, error: BaseException | None) -> None:
        self._watchdog.is_clearing_up = self._requests.is_clearing_up = True
        if error is not None:
            self._requests.is_answered = True
            # Code that was interrupted may have made another error of it.
            if not isinstance(error, Stopped | Interrupted) and (stop := self._requests.before_training()):
                error = Interrupted(stop)
        clear_up(self._cleanup, config, error)

    def _require_no_stop(self) -> None:
        """Code that caught an interruption has gone on with something else, which must not become part of the run."""
        if self._watchdog.interruption:
            raise self._watchdog.interruption
        if stop := self._requests.before_training():
            raise Interrupted(stop)

    def restore(self, model: nn.Module, optimizer: Any, **named: Any) -> int:
        """Load the newest sound checkpoint, if there is one, and return the steps done.

        `named` are further models and optimizers, and anything else with a state_dict. They are saved too.
        """
        opened, clock = self._opened, self._clock
        self._learners.attach(model, optimizer, named)
        self._cleanup.callback(self._fast_paths.close)
        choices = {} if opened.finished else tune(opened, self._learners, self._fast_paths, self._data)
        self._logger.announce()
        if opened.finished:
            clock.step = load_final_model(opened, self._learners, as_built=True)["run_step"]
            return clock.step
        refuse_changed_rate(self._learners.extras, {change["setting"] for change in opened.changes})
        checkpoint = self._saver.resume()
        if checkpoint is None and self.config.init_from is not None:
            warm_start_others(self._learners, place(self.config.init_from), opened.ranks)
        self._learners.start_averages(checkpoint)
        self._watch.start()
        self._require_no_stop()
        self._logger.begin(checkpoint, choices)
        self._require_no_stop()
        clock.start(shipped_loop=called_by_the_shipped_loop())
        return clock.step

    def continues(self, step: int) -> bool:
        """Whether another step follows. It takes the checkpoint that was asked for, and on a stop raises Stopped."""
        clock = self._clock
        self._between_steps()
        over = self._opened.finished or step >= (self.config.steps or 0) or self._evaluator.best.out_of_patience
        must_stop = clock.must_stop and (clock.evaluation_owed or not over)
        if (must_stop or over) and not self._opened.finished:
            self._saver.save_and_wait()
        if must_stop:
            raise self._stopped()
        clock.place = "after a step" if over else "top of a step"
        return not over

    def _stopped(self) -> Stopped:
        stopped = self._clock.stopped()
        if mirror := self._opened.mirror:
            self._opened.ranks.on_main(mirror.send_marks)
        return stopped

    def _between_steps(self) -> None:
        if self._watchdog.interruption:
            raise self._watchdog.interruption
        if self._clock.place == "before the loop":
            self._state.enter_the_loop()
            self._clock.place = "after a step"
            if self._clock.evaluation_owed and self._opened.setup.val:
                self._validation.evaluate(self._clock.step, may_be_put_off=self._clock.shipped_loop)
        self._learners.release()
        if self._clock.steps_since_start == 1 and self._clock.place == "after a step":
            self._watch.after_the_first_step(self._clock.shipped_loop)
        if self._saver.is_asked:
            with self._logger.speed.paused():
                self._saver.between_steps()

    @property
    def batches(self) -> Iterator[tuple[Iterator[tuple[int, Any]], int]]:
        """`next` gives this process's (index in the global batch, micro-batch) pairs, and the global batch's count."""
        return iter(self._next_batch, None)

    def _next_batch(self) -> tuple[Iterator[tuple[int, Any]], int]:
        if self._clock.place != "in a step":
            self._between_steps()
            self._clock.place = "in a step"
            self._learners.begin_step()
        phases.enter("data")
        before = self._data.state_dict()
        try:
            try:
                self._clock.awaits_a_batch = True
                micro_batches, count = next(self._data)
            finally:
                self._clock.awaits_a_batch = False
                if self._watchdog.interruption:
                    raise self._watchdog.interruption
        except Interrupted as interruption:
            if self._clock.can_save_without_the_batch:
                self._data.load_state_dict(before)
                self._saver.save_and_wait()
                if isinstance(interruption.reason, Stopped):
                    interruption.reason = self._stopped()
            raise
        self._guard.note_batch(count)
        return micro_batches, count

    def seed(self, step: int, index: int) -> None:
        """Seed torch, NumPy and `random` for the micro-batch that has this index in the step's global batch."""
        phases.enter("forward")
        self._learners.begin_micro_batch(index)
        self._guard.begin_micro_batch()
        seed_globals(derive(self.config.seed, "step", step, index), self._device)

    def add(self, sums: Mapping[str, Any]) -> None:
        """Count one micro-batch's sums towards the step."""
        phases.enter("optimizer")
        self._guard.add(sums)

    def guard(self, grad_norm: Any, optimizer: Any = None) -> bool:
        """Whether this optimizer may step; by default the first. If not, weights and buffers stay as they were."""
        self._watch.before_the_step()
        if self.config.same_bits:  # or what is drawn next would follow each process's last micro-batch
            seed_globals(derive(self.config.seed, "guard", self._clock.step, self._guard.calls), self._device)
        self._logger.log_histograms(self._clock.step + 1)
        return self._guard.judge(grad_norm, optimizer)

    def advance(self, count: int) -> int:
        """Close the step, and return the number of steps done."""
        phases.enter("other")
        entry = self._guard.end_step(self._clock.step + 1, count)
        step = self._clock.tick()
        self._step_log.add(entry)
        self._learners.end_step(step)
        self._logger.end_step(step, count)
        if self._clock.steps_since_start == 1:
            self._evaluator.expect_monitor_among(entry.names())
        self._saver.end_step()
        return step

    def due(self, step: int, every: int) -> bool:
        """True every `every` steps, and at the last one."""
        return step == self.config.steps or (every > 0 and step % every == 0)

    @property
    def wants_save(self) -> bool:
        """Whether this step is a new best, or `save_minutes` have passed."""
        return self._clock.wants_save

    @wants_save.setter
    def wants_save(self, value: bool) -> None:
        self._clock.wants_save = value

    def log(self, step: int, values: Mapping[str, Any] | None = None) -> None:
        """Log the means since the last call, and `values` by tag: numbers, texts, images, figures and tensors."""
        self._logger.log_means(step, values or {})

    def evaluate(self, step: int) -> dict[str, float]:
        """Score the validation data, log the figures, and return them by tag."""
        if not self._opened.setup.val:
            return {}
        return self._validation.evaluate(step, may_be_put_off=called_by_the_shipped_loop())

    def save(self, step: int) -> None:
        """Ask for a checkpoint of this step. It also holds whatever the loop does up to its next `continues`."""
        if not self._opened.finished:
            with self._logger.speed.paused():
                self._saver.request()

    def finish(self, step: int) -> Result:
        """Write `model/`, and leave the task's model with the same weights."""
        if self._opened.finished:  # the lines after the loop may have changed the weights a second time
            load_final_model(self._opened, self._learners)
        else:
            with self._saver.final_state() as last:
                self._logger.end()
                write_final_model(self._opened, self._learners, last, step, self._evaluator.best)
        return result_of(self._opened, step)
