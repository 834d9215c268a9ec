"""The loop's one handle on all that surrounds its arithmetic. The work is done by the parts that it names."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from accelerate import Accelerator
from torch import Tensor, nn

from trainer.config import Config
from trainer.data.batches import Batches
from trainer.devices.cpu import torch_threads
from trainer.errors import InputError, Stopped, TrainerError
from trainer.parallel import same_bits
from trainer.parallel.accelerator import TrainerAccelerator
from trainer.parallel.models import strategy_of
from trainer.parallel.optimizer import plain_optimizer
from trainer.parallel.ranks import Ranks
from trainer.process import phases
from trainer.process.signals import Interrupted
from trainer.process.stopping import BY_THE_LAUNCHER, StopRequests
from trainer.process.watchdog import Watchdog
from trainer.rules import current_rules
from trainer.run.branch import BRANCHED_AT
from trainer.run.examination import Examination
from trainer.run.failures import clear_up
from trainer.run.final_model import load_final_model, result_of, write_final_model
from trainer.run.folder import RunFolder
from trainer.run.logger import RunLogger
from trainer.run.opening import open_run
from trainer.run.saving import Saver, open_checkpointer
from trainer.run.status import LoopStatus, WatchedRun
from trainer.run.tuning import tune
from trainer.run.warm_start import warm_start_others
from trainer.scoped import setting
from trainer.seeding import borrowed_globals, derive, seed_globals
from trainer.speed.compiling import Compiler, launcher_compiles
from trainer.speed.determinism import chosen_kernels
from trainer.task import Build, Result, Task
from trainer.training.evaluation import Evaluator
from trainer.training.fast_paths import FastPaths
from trainer.training.guard import Guard
from trainer.training.learners import Learners
from trainer.training.loop_checks import LoopChecks
from trainer.training.own_schedule import OwnSchedule, following_rates, other_rates, schedule_of
from trainer.training.reuse import note_as_trained
from trainer.training.rollouts import rolled_out
from trainer.training.schedulers import refuse_changed_rate
from trainer.training.step_log import StepLog


class _EvaluationCutOff(BaseException):
    """Leaves the loop's `evaluate` function for a stop, past any `except Exception` in it."""


class Run:
    """A context manager that locks the run folder and builds the task. Every process calls every method.

    `low_memory` is for a loop that keeps no gradient past `zero_grad`, and reads no trained weight before `restore`.
    """

    task: Task
    """What `build` returned."""
    config: Config
    """With `steps`, `warmup`, `micro_batch_size` and `grad_accum` resolved to numbers."""
    wants_save: bool
    """Whether `save_minutes` have passed, or an evaluation in this step was a new best."""

    def __init__(
        self, accelerator: Accelerator, build: Build | Task, config: Config, *, low_memory: bool = False
    ) -> None:
        if not isinstance(accelerator, TrainerAccelerator):
            raise InputError("Run needs the accelerator that trainer.make_accelerator(config) gives. Use that one")
        self._cleanup, self._device, self._status = ExitStack(), accelerator.device, LoopStatus()
        self._restored: Saver | None = None
        self._schedule: OwnSchedule | None = None
        self._evaluate: Callable[[int], object] | None = None
        self._must_stop = self._has_closed_the_step = self._may_cut_off_evaluation = self.wants_save = False
        folder, alone = RunFolder(Path(config.out).absolute()), accelerator.num_processes == 1
        self._requests = StopRequests(folder.stop_file, config.time_limit, accelerator.is_main_process, alone)
        self._watchdog = Watchdog(config, WatchedRun(self._status, self._requests, folder, alone))
        try:
            self._open(accelerator, build, config, low_memory)
        except BaseException as error:
            self._clear_up(config, error)
            raise

    def _open(self, accelerator: TrainerAccelerator, build: Build | Task, config: Config, low_memory: bool) -> None:
        enter = self._cleanup.enter_context
        enter(accelerator.process_settings.applied())
        enter(borrowed_globals(self._device))
        enter(self._requests)
        enter(self._watchdog)
        if config.same_bits:
            same_bits.refuse_the_launch(strategy_of(accelerator), config.compile or launcher_compiles(accelerator))
            enter(torch_threads(1))  # a CPU's kernels cut their sums by the number of threads
        self._ranks = ranks = enter(Ranks())
        self._opened = opened = enter(open_run(accelerator, build, config, ranks))
        self._require_no_stop()
        setup = opened.setup
        self.task, self.config = task, config = setup.task, setup.config

        enter(chosen_kernels(config, self._device, setup.hints.suits_compiling))
        compiler = enter(closing(Compiler(accelerator)))
        models = enter(accelerator.running(task.model, config, ranks))
        models.first.may_reuse_gradients, models.first.skips_first_weights = low_memory, low_memory and opened.resumes
        models.first.uses_every_parameter = setup.hints.uses_every_parameter
        self._learners = learners = enter(closing(Learners(models, task, config)))
        self._fast_paths = FastPaths(setup, learners, compiler, ranks)
        self._guard = enter(closing(Guard(learners)))
        self._step_log = StepLog(config.max_bad_steps, ranks, setup.hints.counts_tokens)
        self._checks = LoopChecks(task, learners, self._step_log, config, ranks)
        self._data = enter(closing(Batches(task, setup.train, config, ranks, self._device)))
        enter(setting(setup.loss, "known_count", self._data.count_of))
        self._cleanup.push(lambda kind, *_: self._note_the_training(build, kind))
        self._evaluator = enter(closing(Evaluator(setup, opened.data["val"], learners, ranks)))
        self._logger = enter(RunLogger(opened, learners, self._step_log, self._data, self._fast_paths))

    def _note_the_training(self, build: Build | Task, ended_by: type[BaseException] | None) -> None:
        """--profile leaves its loops by an exception of its own, and uses the model again."""
        if self._status.step and issubclass(ended_by or Exception, Exception | KeyboardInterrupt):
            note_as_trained(self.task.model, build)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self._clear_up(self.config, error)
        if error is None and (stop := self._requests.unanswered()):
            raise stop

    def _clear_up(self, config: Config, error: BaseException | None) -> None:
        self._watchdog.is_clearing_up = self._requests.is_clearing_up = True
        self._evaluate = None  # it may refer to this run, and a cycle would keep the model until Python collects it
        if error is not None:
            self._requests.is_answered = True
            # Code that was interrupted may have made another error of it.
            is_other = isinstance(error, Exception | KeyboardInterrupt) and not isinstance(error, Stopped)
            if is_other and (stop := self._requests.before_training()):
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
        opened, learners, enter = self._opened, self._learners, self._cleanup.enter_context
        self._schedule = None if other_rates() else schedule_of(plain_optimizer(optimizer))
        learners.attach(model, optimizer, named | ({"scheduler": self._schedule.scheduler} if self._schedule else {}))
        self._cleanup.callback(self._fast_paths.close)
        examination, best = Examination(opened, learners), self._evaluator.best
        if not opened.resumes:
            examination.try_the_task()
        choices = {} if opened.finished else tune(opened, learners, self._fast_paths, self._data, examination.trial)
        self._logger.announce()
        self._state = learners.named_state(self._ranks, {"data": self._data, "ledger": self._step_log, "best": best})
        if opened.finished:
            examination.check_the_finished_run(self._state)
            self._status.step = load_final_model(opened, learners, as_built=True)["run_step"]
            return self._status.step
        refuse_changed_rate(learners.extras, {change["setting"] for change in opened.changes})
        if self.task.preview and not opened.setup.val:
            self._evaluator.training_batch = examination.trial.batches(self.config.micro_batch_size or 1, 1)[0][0]
        checkpointer = enter(open_checkpointer(opened, self._state))
        self._restored = enter(Saver(opened, checkpointer, self._status, self._logger, best, self._checks, examination))
        checkpoint = self._saver.resume()
        if checkpoint is None and opened.init_from is not None:
            warm_start_others(learners, opened.init_from, self._ranks)
        # Figures of other code say nothing of this, and a branch lacks the old run's best checkpoint.
        if examination.changes or self._status.step == current_rules().decisions.get(BRANCHED_AT):
            best.begin_again()
        examination.check_the_split()
        enter(setting(opened.setup.loss, "on_first_training_call", partial(self._check_the_loss, examination)))
        learners.start_averages(checkpoint)
        self._checks.start()
        if self._schedule:
            self._schedule.read_the_groups()
            enter(following_rates(self._schedule.rate))
        self._require_no_stop()
        self._logger.begin(checkpoint, choices, examination.changes)
        self._require_no_stop()
        self._requests.training = True
        self._saver.restart_timer()
        return self._status.step

    def _check_the_loss(self, examination: Examination, loss: Tensor) -> None:
        """Only now is it known that the loop trains with it."""
        examination.object_to_the_split()
        self._checks.idle_weights.note_those_in(loss)

    @property
    def _saver(self) -> Saver:
        return self._require_restore()

    def _require_restore(self) -> Saver:
        if self._restored is None:
            raise InputError("the loop has not called run.restore(model, optimizer). Call it before the first step")
        return self._restored

    def continues(self, step: int, evaluate: Callable[[int], object] | None = None) -> bool:
        """Take the step's checkpoint, call `evaluate(step)` if it is due, and say whether another step follows.

        A resume repeats that call. On a stop request this saves and raises Stopped.
        """
        if self._opened.finished:
            return False
        self._evaluate, status = evaluate, self._status
        self._close_the_step()
        if status.evaluation_owed and not self._must_stop:
            self._evaluate_after_the_checkpoint(step)
        is_over = step >= (self.config.steps or 0) or self._evaluator.best.out_of_patience
        if is_over and not status.evaluation_owed:
            self._saver.save_and_wait()
            return False
        if self._must_stop:
            self._saver.save_and_wait()
            raise self._stopped()
        self._wait_for_the_batch()
        return True

    def _close_the_step(self) -> None:
        """The state is here what a resume starts from."""
        status = self._status
        if self._watchdog.interruption:
            raise self._watchdog.interruption
        if not status.has_begun and status.step:
            self._state.restore_switches_and_generators()
        status.has_begun = self._has_closed_the_step = True
        self._learners.release()
        if status.steps_since_start == 1:
            self._checks.after_the_first_step()
        # A loop that evaluates inside its steps cannot be saved in between, so it is saved one step earlier.
        evaluates_next = not self._evaluate and self._is_time_to_evaluate(status.step + 1)
        if self._must_stop:
            self._saver.request()
        self._saver.save_if_requested(or_interim=status.evaluation_owed or evaluates_next, wait=self._must_stop)

    def _is_time_to_evaluate(self, step: int) -> bool:
        has_something_to_do = bool(self._opened.setup.val or self.task.preview) or self._evaluate not in (
            None,
            self.evaluate,
        )
        return has_something_to_do and self.due(step, self.config.eval_every)

    def _evaluate_after_the_checkpoint(self, step: int) -> None:
        with suppress(_EvaluationCutOff), setting(self, "_may_cut_off_evaluation", True), self._logger.speed.paused():
            (self._evaluate or self.evaluate)(step)
            self._status.evaluation_owed = False
        self._learners.release()
        self._saver.save_if_requested()
        self._agree_on_stop()

    def _agree_on_stop(self) -> bool:
        self._must_stop = not self._ranks.everywhere(self._requests.reason() is None)
        return self._must_stop

    def _stopped(self) -> Stopped:
        """Mark the folder as stopped, and return the error that says so."""
        opened, reasons = self._opened, [reason for reason in self._ranks.gather(self._requests.reason()) if reason]
        own = [reason for reason in reasons if reason not in BY_THE_LAUNCHER]
        self._ranks.on_main(lambda: opened.folder.mark_stopped(for_good=bool(own)))
        if opened.mirror:
            self._ranks.on_main(opened.mirror.send_marks)
        self._requests.is_answered = True
        where = f"at step {self._status.step} by {(own or reasons)[0]}"
        return Stopped(
            f"stopped {where}, with a checkpoint. Give the same command{' without --fresh' * self.config.fresh} to go "
            "on"
        )

    def _wait_for_the_batch(self) -> None:
        """No line of the next step has run yet. So if the data fails or stalls, one process can still save."""
        try:
            with self._awaiting_a_batch():
                self._data.wait_for_the_next()
        except (Exception, Interrupted) as error:
            if self._ranks.size == 1 and self._status.steps_since_start:
                with suppress(TrainerError, OSError):  # the cause may be the disk
                    self._saver.save_and_wait()
                    if isinstance(error, Interrupted) and isinstance(error.reason, Stopped):
                        error.reason = self._stopped()
            raise

    @contextmanager
    def _awaiting_a_batch(self) -> Iterator[None]:
        phases.enter("data")
        try:
            self._status.awaits_a_batch = True
            yield
        finally:
            self._status.awaits_a_batch = False
            if self._watchdog.interruption:  # the data's own code may have caught it
                raise self._watchdog.interruption

    @property
    def batches(self) -> Iterator[tuple[Iterator[tuple[int, Any]], int]]:
        """`next` gives this process's (index in the global batch, micro-batch) pairs, and the global batch's count."""
        return iter(self._next_batch, None)

    def _next_batch(self) -> tuple[Iterator[tuple[int, Any]], int]:
        if not self._has_closed_the_step and not self._opened.finished:  # a loop that counts its steps itself
            self._close_the_step()
        if not self._status.is_in_a_step:
            self._status.is_in_a_step = True
            self._learners.begin_step()
        with self._awaiting_a_batch():
            micro_batches, count = next(self._data)
        if self.task.rollout:
            seed = derive(self.config.seed, "rollout", self._data.examples_drawn)
            micro_batches = iter(done := rolled_out(self.task, micro_batches, self._learners, self._ranks, seed))
            if self.task.count:
                count = int(self._ranks.sum(sum(int(self.task.count(batch)) for _, batch in done))[0])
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
        self._require_restore()
        self._checks.before_the_step(self._status.step)
        self._data.refuse_counted_fillers()
        if self.config.same_bits:  # or what is drawn next would follow each process's last micro-batch
            seed_globals(derive(self.config.seed, "guard", self._status.step, self._guard.calls), self._device)
        self._logger.log_histograms(self._status.step + 1)
        return self._guard.judge(grad_norm, optimizer)

    def advance(self, count: int) -> int:
        """Close the step, and return the number of steps done."""
        phases.enter("other")
        status = self._status
        entry = self._guard.end_step(status.step + 1, count)
        status.step, status.steps_since_start = status.step + 1, status.steps_since_start + 1
        status.is_in_a_step = self._has_closed_the_step = False
        status.evaluation_owed = self._evaluate is not None and self._is_time_to_evaluate(status.step)
        stops, overdue = self._ranks.sum(self._requests.reason() is not None, self._saver.is_overdue())
        self._must_stop, self.wants_save = stops > 0, overdue > 0
        self._step_log.add(entry)
        self._learners.end_step(status.step)
        if self._schedule:
            self._schedule.step()
        self._logger.end_step(status.step, count)
        if status.steps_since_start == 1:
            self._evaluator.expect_monitor_among(entry.names())
        self._saver.end_step()
        return status.step

    def due(self, step: int, every: int) -> bool:
        """True every `every` steps, and at the last one."""
        return step == self.config.steps or (every > 0 and step % every == 0)

    def log(self, step: int, values: Mapping[str, Any] | None = None) -> None:
        """Log the means since the last call, and `values` by tag: numbers, texts, images, audio, plots and tensors."""
        self._logger.log_means(step, values or {})

    def evaluate(self, step: int) -> dict[str, float]:
        """Score the validation data, log the figures, and return them by tag."""
        if not (self._opened.setup.val or self.task.preview):
            return {}
        self._step_log.flush_pending_steps()
        with self._logger.speed.paused():
            result = self._evaluator.evaluate(lambda: self._may_cut_off_evaluation and self._agree_on_stop())
        if result is None:
            raise _EvaluationCutOff
        self._agree_on_stop()
        # A step counts once, also where the loop scores other weights too, or a resume repeats the lines before it.
        best = self._evaluator.best
        if step != best.last_evaluated and (self._status.has_begun or self._status.step == 0):
            if result.scores:
                best.require_among(result.scores)
                self.wants_save |= best.update(step, result.scores)
            self._logger.log(step, {**result.scores, **result.previews})
        return result.scores

    def save(self, step: int) -> None:
        """Ask for a checkpoint. It is taken at the next `continues`, and so holds all that the loop does until then."""
        if not self._opened.finished:
            self._saver.request()
            self.wants_save = False

    def finish(self, step: int) -> Result:
        """Write `model/`, and leave the task's model with the same weights."""
        if self._opened.finished:  # the lines after the loop may have changed the weights a second time
            load_final_model(self._opened, self._learners)
        else:
            with self._saver.final_state() as last:
                self._logger.end()
                write_final_model(self._opened, self._learners, last, step, self._evaluator.best)
            self._logger.log_the_final_figures(step)
        return result_of(self._opened, step)
