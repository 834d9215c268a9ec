"""Everything that surrounds the loop's arithmetic. Each method is one line of trainer/loop.py."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from accelerate import Accelerator
from torch import nn

from trainer.backends.accelerator import abandon_process_group, make_backend
from trainer.backends.launcher import command_line, restart_count
from trainer.backends.ranks import Ranks
from trainer.backends.tuning import is_compiled
from trainer.checkpoint.export import read_model
from trainer.config import Config
from trainer.data.batches import Batches, ValidationBatches
from trainer.errors import InputError, Stopped
from trainer.evaluate import evaluate, evaluation_mode
from trainer.messages import say, tallies
from trainer.report.console import figures
from trainer.report.flops import counting_flops
from trainer.report.metrics import latest, read_metrics
from trainer.report.reporter import Reporter, loggable
from trainer.report.speed import Speed
from trainer.report.trackers import require_trackers
from trainer.run.best import Best
from trainer.run.failures import explain
from trainer.run.final_model import write_final_model
from trainer.run.folder import RunFolder
from trainer.run.guard import Guard
from trainer.run.ledger import Entry, Ledger
from trainer.run.saving import Saver, checkpoint_to_resume
from trainer.run.schedulers import review_schedulers
from trainer.run.setup import announce, launch_facts, set_up_everywhere
from trainer.run.stopping import StopRequests
from trainer.run.warm_start import warm_start
from trainer.seeding import derive, seed_globals
from trainer.task import Build, Result, Task


class Run:
    """A context manager that locks the run folder and builds the task. Every process calls every method."""

    task: Task
    config: Config
    """With `steps`, `warmup`, `micro_batch_size` and `grad_accum` resolved to numbers."""
    batches: Batches
    wants_save: bool
    """Whether this step is a new best, or `save_minutes` have passed."""

    def __init__(self, accelerator: Accelerator, build: Build | Task, config: Config) -> None:
        self._accelerator, self._build, self.config = accelerator, build, config
        self._folder = RunFolder(config.out)
        self._cleanup = ExitStack()
        self._saver: Saver | None = None
        self._reporter: Reporter | None = None
        self._entry: Entry | None = None
        self._step, self._stop_agreed, self._evaluation_owed, self.wants_save = 0, False, False, False

    def __enter__(self) -> Self:
        try:
            self._open()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None and not isinstance(error, Stopped):
            abandon_process_group()
        # Explained first: clearing up after a full disk fails again, and that must not hide the cause.
        explained = explain(error, self.config) if error is not None else None
        with suppress(OSError) if error is not None else nullcontext(), self._cleanup:
            if self._saver is not None:
                if not isinstance(error, KeyboardInterrupt):
                    # A checkpoint on its way is the best thing to leave behind, unless it waits for a dead rank.
                    with suppress(Exception) if error is not None else nullcontext():
                        self._saver.writer.wait(60 if error is not None and self._ranks.size > 1 else None)
                self._saver.writer.abandon()
        if explained is not None:
            raise explained from error

    def _open(self) -> None:
        config, folder, enter = self.config, self._folder, self._cleanup.enter_context
        ranks = self._ranks = Ranks()
        stop_file = folder.stop_file if ranks.is_main else None
        self._stop = enter(closing(StopRequests(stop_file, config.time_limit, alone=ranks.size == 1)))
        self._cleanup.callback(folder.release)
        require_trackers(config.trackers)
        ranks.on_main(self._look_at_folder)
        config = replace(config, warmup=ranks.on_main(lambda: folder.with_its_warmup(config).warmup))
        setup = self._setup = set_up_everywhere(self._build, config, self._accelerator, ranks)
        self.task, self.config = setup.task, setup.config
        self._data = ranks.on_main(setup.fingerprints)
        ranks.on_main(folder.claim)
        ranks.each(self._require_shared_folder)
        self._changes = ranks.on_main(lambda: folder.changes(self.config, self._data))
        if config.init_from is not None and not ranks.on_main(folder.has_progress):
            warm_start(self.task.model, Path(config.init_from), self.task.save_frozen)
        self._backend = enter(closing(make_backend(self._accelerator, self.task.model, self.config)))
        device = self._accelerator.device
        self.batches = enter(closing(Batches(self.task, setup.train, self.config, ranks, device)))
        self._validation = None
        if setup.val is not None:
            self._validation = enter(closing(ValidationBatches(self.task, setup.val, self.config, ranks, device)))

    def _look_at_folder(self) -> None:
        """Refuse what can be refused before the build. A new folder is only made once the build has worked."""
        folder = self._folder
        if not folder.path.exists():
            return
        folder.claim()
        if restart_count() and folder.stopped_mark.exists():
            raise Stopped("the run was stopped on purpose, so the launcher's restart does not resume it")
        folder.stopped_mark.unlink(missing_ok=True)
        folder.changes(self.config)

    def _require_shared_folder(self) -> None:
        if not self._folder.path.is_dir():
            raise InputError(f"rank {self._ranks.rank} cannot see --out {self._folder.path}. Put it on a shared disk")

    def restore(self, model: nn.Module, optimizer: Any, **extras: Any) -> int:
        """Load the newest sound checkpoint, if there is one, and return the steps done. `extras` are saved too."""
        config, folder, ranks, backend = self.config, self._folder, self._ranks, self._backend
        backend.attach(model, optimizer)
        sizes = {name: math.prod(shape) for name, shape in backend.shapes.items()}
        announce(self._setup, self._accelerator, backend.describe(), sizes, backend.frozen)
        self._ledger, self._best = (
            Ledger(config.max_bad_steps),
            Best(config.monitor, config.patience, self._data["val"]),
        )
        parts = {"data": self.batches, "ledger": self._ledger, "best": self._best}
        saver = self._saver = Saver(folder, config, backend, ranks, self.task.save_frozen, parts, extras)
        self._was_finished = ranks.on_main(lambda: folder.is_finished(config.steps, config.patience))
        if self._was_finished and self._changes:
            changed = ", ".join(change["setting"] for change in self._changes)
            raise InputError(f"the run has finished, so a change to {changed} can have no effect. Also raise --steps")
        if self._was_finished:
            self._step = ranks.on_main(folder.summary)["run_step"]  # type: ignore[index]
            return self._step

        review_schedulers(optimizer, extras, {change["setting"] for change in self._changes})
        checkpoint = checkpoint_to_resume(folder, config, ranks)
        saver.restore(checkpoint)
        step = self._step = saver.saved_step
        self._first_step = step + 1
        owed = checkpoint is not None and checkpoint.state["evaluation_owed"]
        ranks.on_main(lambda: self._begin_reporting(owed))
        self._guard = Guard(backend)
        self._speed = Speed(self._accelerator, config.batch_size, self.task.count is not None, self.task.flops)
        self._stop.training = True
        if owed:
            self.evaluate(step)
        self._flop_counter = self._cleanup.enter_context(ExitStack())
        counted = self.task.flops is None and not is_compiled(self._accelerator)  # hooks would be compiled in
        self._flop_counts = self._flop_counter.enter_context(counting_flops(self.task.model)) if counted else []
        return step

    def _begin_reporting(self, evaluation_owed: bool) -> None:
        folder, launch = self._folder, launch_facts(self._accelerator, self._backend.describe())
        before = (folder.record() or {}).get("launch", launch)
        if self._step and before["precision"] != launch["precision"]:
            self._changes.append({"setting": "precision", "from": before["precision"], "to": launch["precision"]})
        facts = {"data": self._data, "launch": launch | {"command": command_line(), "directory": os.getcwd()}}
        folder.write_record(self.config, self._step, self._changes, facts)
        folder.write_assets(self.task.assets)
        if self._step:
            say(f"resumed from step {self._step}")
        self._reporter = self._cleanup.enter_context(closing(Reporter(self.config, self._step, evaluation_owed)))

    def continues(self, step: int) -> bool:
        """Whether another step follows. If a stop was asked for, it saves and raises Stopped."""
        over = self._was_finished or step >= (self.config.steps or 0) or self._best.out_of_patience
        if self._stop_agreed and (self._evaluation_owed or not over):
            self._save_and_wait(step)
            reason = next(filter(None, self._ranks.gather(self._stop.reason())))
            self._ranks.on_main(self._mark_stopped)
            raise Stopped(f"stopped at step {step} by {reason}, with a checkpoint. Give the same command to go on")
        return not over

    def _mark_stopped(self) -> None:
        self._folder.stopped_mark.touch()
        self._folder.stop_file.unlink(missing_ok=True)

    def seed(self, step: int, index: int) -> None:
        """Seed torch, NumPy and `random` for the micro-batch that has this index in the step's global batch."""
        seed_globals(derive(self.config.seed, "step", step, index), self._accelerator.device)

    def add(self, sums: Mapping[str, Any]) -> None:
        """Count one micro-batch's sums towards the step."""
        self._guard.add(sums)

    def guard(self, grad_norm: Any) -> bool:
        """Whether to call `optimizer.step`. If anything is not finite, the weights and buffers stay as they were."""
        may_step, self._entry = self._guard.judge(grad_norm)
        return may_step

    def advance(self, count: int) -> int:
        """Close the step, and return the number of steps done."""
        entry, self._entry, saver = self._entry, None, self._saver
        if entry is None or saver is None:
            raise InputError("the loop called run.advance without run.guard(grad_norm) in this step")
        self._step += 1
        entry.step, entry.count = self._step, count
        self._ledger.add(entry)
        if entry.figures.is_cpu:
            self._ledger.settle()
        if self._step == self._first_step:
            self._after_first_step(entry)
        if saver.average:
            saver.average.update(self._step)
        self._speed.step(count, self.batches.seconds_waited)
        if self._reporter:
            self._reporter.console.advance(self._step)
        saver.writer.raise_if_failed()
        stop, overdue = self._ranks.sum(self._stop.reason() is not None, saver.is_overdue())
        self._stop_agreed, self.wants_save = stop > 0, overdue > 0
        return self._step

    def _after_first_step(self, entry: Entry) -> None:
        if self._validation:
            self._best.require_metric(entry.names)
        self._flop_counter.close()
        if self._saver is not None:
            self._saver.get_ready()
        if self._flop_counts and entry.count and self._speed.flops is None:
            self._speed.flops = sum(self._flop_counts) * self._ranks.size / entry.count

    def due(self, step: int, every: int) -> bool:
        """True every `every` steps, and at the last one."""
        return step == self.config.steps or (every > 0 and step % every == 0)

    def log(self, step: int, values: Mapping[str, Any] | None = None) -> None:
        """Log the means since the last call, and `values`: numbers, texts and PIL images, by tag."""
        self._ledger.settle()
        speed = self._speed.take()
        ours = self._ledger.take() | {f"data/{name}": n for name, n in self.batches.counts().items()} if speed else {}
        self._report(step, ours | dict(values or {}) | speed)

    def _report(self, step: int, values: Mapping[str, Any]) -> None:
        plain = {tag: loggable(tag, value) for tag, value in values.items()}
        if self._reporter:
            self._reporter.log(step, plain)

    def evaluate(self, step: int) -> dict[str, float]:
        """Score the validation data and log it. Empty if there is none, or if a stop put it off until the resume."""
        batches, backend, device = self._validation, self._backend, self._accelerator.device
        if batches is None or self._saver is None:
            return {}
        self._ledger.settle()
        averaged = self._saver.average.in_place() if self._saver.average else nullcontext()
        with self._speed.paused(), averaged, evaluation_mode(backend.prepared, device), backend.evaluating() as model:
            scores = evaluate(model, self.task.loss, batches, self._ranks, device, self._agree_on_stop)
            self._evaluation_owed = scores is None
            if scores is None:
                return {}
            seed_globals(derive(self.config.seed, "preview"), device)
            shows = self.task.preview is not None and (self._ranks.is_main or backend.sharded)
            previews = self.task.preview(model, batches.first()) if shows and self.task.preview else {}
        tagged = {f"val/{name}": value for name, value in scores.items()}
        self._report(step, tagged | dict(previews))
        self.wants_save |= self._best.update(step, tagged)
        return tagged

    def _agree_on_stop(self) -> bool:
        self._stop_agreed = self._ranks.sum(self._stop.reason() is not None)[0] > 0
        return self._stop_agreed

    def save(self, step: int) -> None:
        """Write a checkpoint. Training waits only for the copy, unless `background_save` is off."""
        assert self._saver is not None
        self._ledger.settle()
        if step == self.config.steps:
            self._ledger.refuse_if_nothing_was_learnt(step)
        with self._speed.paused():
            self._saver.save(step, self._best.step, self._evaluation_owed)
        self.wants_save = False

    def _save_and_wait(self, step: int) -> None:
        assert self._saver is not None
        self.save(step)
        self._saver.writer.wait()

    def finish(self, step: int) -> Result:
        """Write `model/`, and leave the task's model with the same weights."""
        folder, ranks = self._folder, self._ranks
        assert self._saver is not None
        if self._was_finished:
            say(f"the run in {folder.path} has already finished, at step {step}. For a new one, give another --out")
        else:
            self._save_and_wait(step)
            if self._reporter:
                self._reporter.console.close()
            if totals := self._ledger.totals() + self.batches.counts():
                say(f"in all: {tallies(totals)}")
            write_final_model(folder, self.config, ranks, step, self._best)
        summary: Any = ranks.on_main(folder.summary)
        if self._was_finished or self.config.ema or summary["step"] != step:
            self._saver.state.set_weights(read_model(folder.model))
        metrics = ranks.on_main(lambda: latest(read_metrics(folder.path))) | summary["validation"]
        scores = figures(summary["validation"], "val/")
        say(f"the model of step {summary['step']} is in {folder.model}" + f"  ({scores})" * bool(scores))
        return Result(self.task.model, metrics, step, folder.path)
