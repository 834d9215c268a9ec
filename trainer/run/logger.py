"""What a run says and logs: its first lines, its record in config.json, and the figures of its steps."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

from trainer.checkpoint.reader import Checkpoint
from trainer.data.batches import Batches
from trainer.data.description import describe_training, size_in_words
from trainer.data.holdout import SAME_DATA
from trainer.devices.device import device_name
from trainer.devices.precision import precision_of
from trainer.errors import listing
from trainer.messages import say, tallies, warn
from trainer.parallel.piece import Piece
from trainer.process.launcher import command_line
from trainer.process.signals import Interrupted
from trainer.report.flops import counting_flops
from trainer.report.histograms import histograms_of
from trainer.report.metrics import monitored
from trainer.report.reporter import Reporter, loggable, one_by_one
from trainer.report.speed import Speed
from trainer.rules import current_rules
from trainer.run.assets import write_assets
from trainer.run.opening import OpenRun
from trainer.run.record import write_record
from trainer.speed.determinism import is_deterministic
from trainer.training.fast_paths import COMPILING, FastPaths
from trainer.training.learners import Learners
from trainer.training.step_log import StepLog


class RunLogger:
    def __init__(
        self, opened: OpenRun, learners: Learners, step_log: StepLog, batches: Batches, fast_paths: FastPaths
    ) -> None:
        self._fast_paths = fast_paths
        self._opened, self._learners, self._step_log, self._batches = opened, learners, step_log, batches
        task = opened.setup.task
        self.speed = Speed(opened.accelerator, task.count is not None, task.flops)
        self._reporter: Reporter | None = None
        self._flop_hooks = ExitStack()
        self._flop_counts: list[int] = []
        self._histograms_done: dict[int, set[str]] = {}

    def _launch(self) -> dict[str, Any]:
        accelerator = self._opened.accelerator
        return {
            "device": accelerator.device.type,
            "processes": accelerator.num_processes,
            "strategy": self._learners.first.strategy.describe(),
            "precision": precision_of(accelerator),
        }

    def announce(self) -> None:
        accelerator, setup, strategy = self._opened.accelerator, self._opened.setup, self._learners.first.strategy
        config, launch = setup.config, self._launch()
        processes = "1 process" if launch["processes"] == 1 else f"{launch['processes']} processes"
        parts = [f"device {device_name(accelerator.device)}", processes, launch["strategy"], launch["precision"]]
        chosen = {COMPILING: bool(config.compile)} | self._fast_paths.chosen
        parts.append(f"compiled ({self._fast_paths.compiler.backend})" if chosen.pop(COMPILING) else "eager")
        parts += [name for name, is_taken in chosen.items() if is_taken]
        parts.append("deterministic" if is_deterministic(config) else "not deterministic")
        say(" | ".join(part for part in parts if part != "single"))
        split = f"{config.micro_batch_size} micro × {config.grad_accum} accumulation × {processes}"
        batch = f"batch {config.batch_size} = {split}"
        if config.batch_tokens:
            batch = f"batch of up to {config.batch_tokens:,} tokens in {config.grad_accum} accumulation × {processes}"
        say(f"{batch} | {config.steps:,} steps")
        if config.same_bits:
            micro_batches = (config.grad_accum or 1) * launch["processes"]
            counts = listing([str(count) for count in range(1, micro_batches + 1) if micro_batches % count == 0])
            say(f"with --micro-batch-size {config.micro_batch_size}, these process counts give the same bits: {counts}")
        total = sum(map(math.prod, strategy.shapes.values()))
        frozen = sum(math.prod(strategy.shapes[name]) for name in strategy.frozen)
        trainable = f" ({total - frozen:,} trainable)" if frozen else ""
        sets = ", ".join(f"{name} {size_in_words(data, config.val_rows)}".strip() for name, data in setup.val.items())
        say(f"{total:,} parameters{trainable} | train {size_in_words(setup.train, None)} | validation {sets or 'none'}")
        further = {learner.name: learner.strategy for learner in self._learners.all[1:]}
        further |= {f"{name} (frozen)": own for name, own in self._learners.frozen.strategies.items()}
        for name, own in further.items():
            say(f"{name}: {sum(map(math.prod, own.shapes.values())):,} parameters")
        if len(setup.val) > 1:
            say(f"the best step is decided by {monitored(config.monitor, list(setup.val))[0]}")
        if not setup.hints.is_tested and self._opened.data["train"] == self._opened.data["val"]:
            say(SAME_DATA)
        describe_training(setup.train, setup.val, config, launch["processes"])
        modes = {name: module.training for name, module in setup.task.model.named_modules()}
        if resting := [name for name, training in modes.items() if not training and modes[name.rpartition(".")[0]]]:
            say(f"left in eval mode, as the task has them: {listing(resting, 3)}")

    def begin(self, checkpoint: Checkpoint | None, choices: dict[str, Any], edits: list[dict[str, Any]]) -> None:
        self._opened.ranks.on_main(lambda: self._begin_on_main(checkpoint, choices, edits))
        if self._opened.setup.config.histogram_every and not self._learners.first.strategy.keeps_gradients:
            warn("DeepSpeed drops the gradients inside its step, so --histogram-every logs the weights only")
        if self.speed.flops is None:
            self.speed.flops = self._fast_paths.flops
        if self.speed.flops is None and not self._opened.setup.config.compile:  # hooks would be compiled in
            self._flop_counts = self._flop_hooks.enter_context(counting_flops(self._opened.setup.task.model))
        self.speed.start()
        self._examples_before = self._batches.examples_drawn

    def _begin_on_main(self, checkpoint: Checkpoint | None, choices: dict[str, Any], edits: list[Any]) -> None:
        opened, launch = self._opened, self._launch()
        state: dict[str, Any] = {"step": 0, "lines_of_this_step": 0, "lines_before": 0, "evaluation_owed": False}
        state |= checkpoint.state if checkpoint else {}
        step = state["step"]
        folder, changes = opened.folder, opened.changes + edits
        before = (folder.record() or {}).get("launch", launch)
        if step and before["precision"] != launch["precision"]:
            changes.append({"setting": "precision", "from": before["precision"], "to": launch["precision"]})
        facts: dict[str, Any] = {
            "data": opened.data,
            "choices": choices,
            "decisions": current_rules().decisions,
            "trains_with_assets": opened.setup.hints.trains_with_assets,
            "launch": launch | {"command": command_line(), "directory": opened.directory},
        }
        if opened.mirror:
            facts["store"] = opened.mirror.root.url
        write_record(folder, opened.setup.config, step, changes, facts)
        write_assets(folder, opened.setup.task.assets)
        if step:
            say(f"resumed from step {step}")
        lines = state["lines_of_this_step"], state["lines_before"]
        self._reporter = Reporter(folder.path, opened.setup.config, step, *lines, state["evaluation_owed"])
        if opened.mirror:
            opened.mirror.send_start()

    def end_step(self, step: int, count: int) -> None:
        self._flop_hooks.close()
        if self._flop_counts and count:
            self.speed.flops = sum(self._flop_counts) * self._opened.ranks.size / count
        self._flop_counts = []
        drawn = self._batches.examples_drawn
        self.speed.step(count, drawn - self._examples_before, self._batches.seconds_waited)
        self._examples_before = drawn
        if self._reporter:
            self._reporter.console.advance(step)

    def log_means(self, step: int, values: Mapping[str, Any]) -> None:
        step_log = self._step_log
        step_log.flush_pending_steps()
        speed = self.speed.take()
        means = step_log.take() | {f"data/{name}": n for name, n in self._batches.figures().items()} if speed else {}
        self.log(step, means | dict(values) | speed)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        plain = {tag: loggable(tag, value) for tag, value in one_by_one(values)}
        if self._reporter and plain:
            self._reporter.log(step, plain)

    def log_the_final_figures(self, step: int) -> None:
        """Those of `model/`, which need not be the last step's."""
        if self._reporter:
            validation = (self._opened.folder.summary() or {}).get("validation", {})
            self._reporter.draw(step, {f"final/{tag.removeprefix('val/')}": value for tag, value in validation.items()})

    def lines_of(self, step: int) -> int:
        return self._reporter.lines_of(step) if self._reporter else 0

    def lines_before(self, step: int) -> int:
        return self._reporter.lines - self._reporter.lines_of(step) if self._reporter else 0

    def log_histograms(self, step: int) -> None:
        """At each guard, of the models that have gradients then. The weights are those before the step."""
        every = self._opened.setup.config.histogram_every
        if not every or step % every:
            return
        pieces: dict[str, Piece] = {}
        for learner in self._learners.all:
            strategy, prefix = learner.strategy, f"{learner.name}/" if learner.name else ""
            pieces |= {
                f"weights/{prefix}{n}": piece for n, piece in strategy.weights().items() if n in strategy.trained
            }
            pieces |= {f"gradients/{prefix}{n}": Piece.of(g.to_dense()) for n, g in strategy.gradients().items()}
        done = self._histograms_done = {step: self._histograms_done.get(step, set())}
        new = {tag: piece for tag, piece in pieces.items() if tag not in done[step]}
        done[step].update(new)
        with self.speed.paused():
            self.log(step, histograms_of(new, self._opened.ranks))

    def end(self) -> None:
        if self._reporter:
            self._reporter.console.close()
        if totals := self._step_log.totals() + self._batches.counts():
            say(f"in all: {tallies(totals)}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self._flop_hooks.close()
        if self._reporter:
            self._reporter.close(error.reason if isinstance(error, Interrupted) else error)
