"""A task whose batches the model itself completes. All of a step's come first, so that its count is known in time."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch

from trainer.parallel.ranks import Ranks
from trainer.seeding import derive, seed_globals
from trainer.task import Task
from trainer.training.evaluation import evaluation_mode
from trainer.training.learners import Learners


def rolled_out(
    task: Task, micro_batches: Iterable[tuple[int, Any]], learners: Learners, ranks: Ranks, seed: int
) -> list[tuple[int, Any]]:
    assert task.rollout
    strategies, device, done = learners.models.strategies, learners.models.accelerator.device, []
    # Processes may call the model more or less often, so each gathers its weights where it can.
    alone = ranks.everywhere(all(strategy.runs_alone() for strategy in strategies))
    with ExitStack() as stack:
        stack.enter_context(evaluation_mode([m for own in strategies for m in (own.prepared, own.model)], device))
        model, *_ = [stack.enter_context(strategy.evaluating(alone)) for strategy in strategies]
        for index, batch in micro_batches:
            seed_globals(derive(seed, index), device)
            with torch.no_grad():
                done.append((index, task.rollout(model, batch)))
    return done
