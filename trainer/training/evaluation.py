"""Evaluation: every example once, with no trace left on training."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from trainer.data.placement import map_tensors, to_device
from trainer.data.records import SKIPPED
from trainer.data.validation import ValidationBatches
from trainer.errors import InputError
from trainer.parallel.ranks import Ranks
from trainer.report.metrics import validation_tag
from trainer.seeding import borrowed_globals, derive, seed_globals
from trainer.task import Task
from trainer.training.best import Best
from trainer.training.learners import Learners
from trainer.training.loss import Loss
from trainer.training.outputs import Outputs
from trainer.training.setup import Setup
from trainer.training.sums import Sums, Totals

T = TypeVar("T")


@contextmanager
def evaluation_mode(models: list[nn.Module], device: torch.device) -> Iterator[None]:
    """Each module gets back its own mode, so that a frozen BatchNorm stays frozen."""
    modes = {module: module.training for model in models for module in model.modules()}
    for model in models:
        model.eval()
    try:
        # Eager, since a last short batch or a growing sample would each compile the model again.
        with borrowed_globals(device), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for model in models:  # a model's own `train` may undo what its `eval` did, such as a choice of kernels
            model.train(modes[model])
        for module, training in modes.items():
            module.training = training


def without_gradients(work: Callable[[], T]) -> T:
    """Unless the work turns out to need them, as a loss does that differentiates the model by its input."""
    try:
        with torch.no_grad():
            return work()
    except RuntimeError as error:
        if "require grad" not in str(error):
            raise
    with torch.enable_grad():
        return work()


def score(
    model: nn.Module,
    task: Task,
    batches: ValidationBatches,
    interrupted: Callable[[], bool] = lambda: False,
    loss: Loss | None = None,
) -> dict[str, float] | None:
    """The means, the metrics and the count of one set; None if it was interrupted. Call it in `evaluation_mode`."""
    ranks, sums, count = batches.ranks, Sums(), 0
    outputs = Outputs(ranks)
    for batch in batches:
        if interrupted():
            return None
        seed = derive("evaluation", batch.number)
        if task.rollout:
            seed_globals(seed, batches.device)
            data = task.rollout(model, batch.data)
            batch = batch._replace(data=data, targets=int(task.count(data)) if task.count else batch.targets)
        if task.outputs:
            seed_globals(seed, batches.device)
            outputs.add(task.outputs(model, batch.data), batch.examples)
        seed_globals(seed, batches.device)
        with loss.counting(batch.targets) if loss else nullcontext():
            found = task.loss(model, batch.data)
        if batch.examples:
            sums.add(found)
            count += batch.targets
        if task.outputs:  # small tensors that stay would keep the allocator from reusing each batch's memory
            sums.to_host()
    total_count, skipped = map(int, ranks.sum(count, batches.tally.counts[SKIPPED]))
    if not total_count:
        raise InputError("the validation data has no example with a target. Give other validation data")
    totals = Totals.of_processes(ranks.gather(sums.read())).counted(total_count)
    means = dict.fromkeys(sorted(totals.sums), math.nan) | totals.means()
    metrics = outputs.score(task.metrics) if task.metrics else {}
    if taken := metrics.keys() & {*means, "count", SKIPPED}:
        raise InputError(f"the task's metrics gave {min(taken)!r}, a name that is in use already. Choose another")
    return means | metrics | {"count": total_count} | ({SKIPPED: skipped} if skipped else {})


@dataclass
class Evaluated:
    scores: dict[str, float]
    previews: Mapping[str, Any]


class Evaluator:
    def __init__(self, setup: Setup, fingerprint: str | None, learners: Learners, ranks: Ranks) -> None:
        self._setup, self._learners, self._ranks = setup, learners, ranks
        self._device = learners.models.accelerator.device
        self._batches: dict[tuple[str, bool], ValidationBatches] = {}
        self._open = ExitStack()
        self.training_batch: Any = None
        """For the preview of a task without validation data."""
        self.best = Best(setup.config.monitor, setup.config.patience, fingerprint, list(setup.val))

    def close(self) -> None:
        self._open.close()

    def expect_monitor_among(self, sums: list[str]) -> None:
        """After the first step, where that shows all that an evaluation will give."""
        setup = self._setup
        if setup.val and setup.task.metrics is None and len(self._learners.optimizers) == 1:
            metrics = [*sums, *setup.hints.validation_sums]
            self.best.require_among(validation_tag(name, metric) for name in setup.val for metric in metrics)

    def evaluate(self, interrupted: Callable[[], bool]) -> Evaluated | None:
        """None if it was interrupted."""
        task, ranks, strategies = self._setup.task, self._ranks, self._learners.models.strategies
        # `outputs` may call a sharded model more often on one process than on another, as generating does. So each
        # gathers the whole weights, or else all of them keep in step by taking every batch.
        alone = bool(task.outputs or task.rollout) and ranks.everywhere(
            all(strategy.runs_alone() for strategy in strategies)
        )
        shared = alone or task.outputs is None
        scores: dict[str, float] = {}
        modules = [strategy.prepared for strategy in strategies] + [strategy.model for strategy in strategies]
        with evaluation_mode(modules, self._device), self._learners.evaluating(alone) as model:
            for name in self._setup.val:
                found = without_gradients(
                    partial(score, model, task, self._batches_of(name, shared), interrupted, self._setup.loss)
                )
                if found is None:
                    return None
                scores |= {validation_tag(name, metric): value for metric, value in found.items()}
            if not shared:  # or rounding could let the processes decide differently
                scores = ranks.on_main(lambda: scores)
            seed_globals(derive(self._setup.config.seed, "preview"), self._device)
            if (preview := task.preview) and (ranks.is_main or any(strategy.sharded for strategy in strategies)):
                return Evaluated(scores, without_gradients(lambda: preview(model, self._previewed(shared))))
            return Evaluated(scores, {})

    def _previewed(self, shared: bool) -> Any:
        if self._setup.val:
            return self._batches_of(next(iter(self._setup.val)), shared).first()
        return to_device(map_tensors(self.training_batch, torch.clone), self._device)

    def _batches_of(self, name: str, shared: bool) -> ValidationBatches:
        if (name, shared) not in self._batches:
            setup, ranks = self._setup, self._ranks if shared else Ranks(alone=True)
            batches = ValidationBatches(setup.task, setup.val[name], setup.config, ranks, self._device)
            self._batches[name, shared] = self._open.enter_context(closing(batches))
        return self._batches[name, shared]
