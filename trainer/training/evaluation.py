"""Evaluation from sums: every example once, with no trace left on training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer.backends.ranks import Ranks
from trainer.data.batches import ValidationBatches
from trainer.data.stream import SKIPPED
from trainer.errors import InputError
from trainer.seeding import borrowed_globals, derive, seed_globals
from trainer.training.best import Best
from trainer.training.learner import Learner
from trainer.training.setup import Setup
from trainer.training.sums import Loss, as_vector


@contextmanager
def evaluation_mode(models: list[nn.Module], device: torch.device) -> Iterator[None]:
    """Each module gets back its own mode, so that a frozen BatchNorm stays frozen."""
    modes = [(module, module.training) for model in models for module in model.modules()]
    for model in models:
        model.eval()
    try:
        # Eager, since a last short batch or a growing sample would each compile the model again.
        with borrowed_globals(device), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes:
            module.training = training


def evaluate(
    model: nn.Module,
    loss: Loss,
    batches: ValidationBatches,
    ranks: Ranks,
    device: torch.device,
    interrupted: Callable[[], bool] = lambda: False,
) -> dict[str, float] | None:
    """Each sum over the count, and the count; None if it was interrupted. Call it inside `evaluation_mode`."""
    names: list[str] = []
    vectors, count = [], 0
    for batch, batch_count, number in batches:
        if interrupted():
            return None
        seed_globals(derive("evaluation", number or 0), device)
        sums = loss(model, batch)
        names = names or sorted(sums)
        if number is not None:
            vectors.append(as_vector(sums, names, device))
            count += batch_count
    own = torch.stack(vectors).cpu().double().sum(0).tolist() if vectors else [0.0] * len(names)
    *totals, total_count, skipped = ranks.sum(*own, count, batches.counts[SKIPPED])
    if not total_count:
        raise InputError("the validation data has no example with a target. Give other validation data")
    figures = {name: total / total_count for name, total in zip(names, totals, strict=True)}
    return figures | {"count": int(total_count)} | ({SKIPPED: int(skipped)} if skipped else {})


@dataclass
class Evaluated:
    scores: dict[str, float]
    previews: dict[str, Any]
    is_best: bool


class Evaluator:
    def __init__(self, setup: Setup, fingerprint: str | None, learner: Learner, ranks: Ranks) -> None:
        self._task, self._seed, self._learner, self._ranks = setup.task, setup.config.seed, learner, ranks
        self._device = learner.backend.accelerator.device
        self._batches = setup.val and ValidationBatches(setup.task, setup.val, setup.config, ranks, self._device)
        self.best = Best(setup.config.monitor, setup.config.patience, fingerprint)

    def expect_monitor_among(self, names: list[str]) -> None:
        if self._batches:
            self.best.require_metric(names)

    def evaluate(self, step: int, interrupted: Callable[[], bool]) -> Evaluated | None:
        """None if it was interrupted."""
        task, learner, batches = self._task, self._learner, self._batches
        if not batches:
            return Evaluated({}, {}, False)
        learner.ledger.settle()
        with evaluation_mode([learner.backend.prepared], self._device), learner.evaluating() as model:
            if (scores := evaluate(model, task.loss, batches, self._ranks, self._device, interrupted)) is None:
                return None
            seed_globals(derive(self._seed, "preview"), self._device)
            shows = self._ranks.is_main or learner.backend.sharded
            previews = task.preview(model, batches.first()) if task.preview and shows else {}
        tagged = {f"val/{name}": value for name, value in scores.items()}
        return Evaluated(tagged, dict(previews), self.best.update(step, tagged))

    def close(self) -> None:
        if self._batches:
            self._batches.close()
