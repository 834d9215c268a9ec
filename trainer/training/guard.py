"""Decides, the same on every process, whether an optimizer may take its step."""

import math
import operator
import threading
from collections.abc import Mapping
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainer.errors import InputError
from trainer.parallel.gradients import gradients_of, total_norm
from trainer.parallel.optimizer import plain_optimizer, skips_bad_steps
from trainer.private.optimizers import report_overflow
from trainer.training.learners import Learners
from trainer.training.step_log import Entry, Verdict
from trainer.training.sums import Sums
from trainer.training.trained_optimizer import TrainedOptimizer, refuse_unsaved


def waiting_is_free(device: torch.device) -> bool:
    return device.type == "cpu"


class Guard:
    def __init__(self, learners: Learners) -> None:
        self._learners, self._accelerator = learners, learners.models.accelerator
        self._zero = torch.zeros((), device=self._accelerator.device)
        self._sums = Sums()
        self._count: int | None = None
        self._verdicts: list[Verdict] = []
        self._bad: Tensor | bool | None = None
        """The verdict under which optimizers are stepping now."""
        self._bad_in_this_step = False
        self._steps = 0
        self._first_seen: WeakKeyDictionary[Any, float] = WeakKeyDictionary()
        """For each optimizer that the loop has not named. One that lasts a single step has no state to lose."""
        self._hook = register_optimizer_step_pre_hook(self._before_any_step)
        self._thread = threading.get_ident()

    def close(self) -> None:
        self._hook.remove()

    @property
    def calls(self) -> int:
        """In this step so far."""
        return len(self._verdicts)

    def add(self, sums: Mapping[str, Any]) -> None:
        self._sums.add(sums)

    def note_batch(self, count: int) -> None:
        self._count = (self._count or 0) + count

    def begin_micro_batch(self) -> None:
        self._bad = None

    def judge(self, reported_norm: Any, optimizer: Any) -> bool:
        """Whether to call `optimizer.step`."""
        learners, sums = self._learners, self._sums
        if not sums.values and not self._verdicts:
            raise InputError("the loop called run.guard without run.add(sums) for any micro-batch")
        covered = self._covered_by(optimizer)
        if shared_scale := learners.models.shared_scale:
            shared_scale.unscale_for_the_guard([state.given for state in covered])
        norm = covered[0].strategy.grad_norm(reported_norm)
        if further := [gradient for state in covered[1:] for gradient in gradients_of(state.plain)]:
            norm = norm + 0 * total_norm(further).float()
        if not self._accelerator.is_main_process:  # all have the same norm, and a sum of them would round
            norm = 0 * norm
        flaws = [flaw for learner in learners.all if (flaw := learner.strategy.buffers.merge()) is not None]
        # Guards that follow each other judge one backward pass, and so the same loss.
        judged = next(s for s in (sums, *(verdict.sums for verdict in reversed(self._verdicts))) if s.values)
        figures = torch.stack([self._loss_in(judged), norm.reshape(()), reduce(operator.add, flaws or [self._zero])])
        if self._accelerator.num_processes > 1:
            dist.all_reduce(figures)
        self._verdicts.append(Verdict(sums, figures, covered[0].name, self._count))
        self._sums, self._count = Sums(), None

        self._bad = bad = self._is_bad(figures, covered[0])
        for learner in learners.all:
            learner.strategy.buffers.keep_unless(bad)
        learners.release()
        self._bad_in_this_step |= bad is True
        return bad is not True

    def _covered_by(self, optimizer: Any) -> list[TrainedOptimizer]:
        """The first optimizer's guard also stands for all that have none of their own."""
        first, *others = self._learners.optimizers
        if optimizer is None or plain_optimizer(optimizer) is first.plain:
            return [first, *(other for other in others if not other.has_own_guard)]
        for other in others:
            if other.plain is plain_optimizer(optimizer):
                other.has_own_guard = True
                return [other]
        raise InputError(
            "run.guard was given an optimizer that is not saved. Name it in run.restore, as in other=other"
        )

    def _loss_in(self, sums: Sums) -> Tensor:
        """A loop with several losses names them as it likes, and then all count."""
        values = sums.values.get("loss") or [value for values in sums.values.values() for value in values]
        return torch.as_tensor(reduce(operator.add, values), dtype=torch.float32, device=self._accelerator.device)

    def _is_bad(self, figures: Tensor, first: TrainedOptimizer) -> Tensor | bool:
        """Whether the step is bad: as a tensor if the optimizer skips it by itself, so that nothing waits."""
        scaler, device = self._accelerator.scaler, first.strategy.state_device
        if self._learners.guard_affects_one_optimizer and not self._learners.models.shared_scale:
            if scaler is not None:
                report_overflow(scaler, first.plain, bad := ~figures.sum().isfinite())
                return bad
            if first.strategy.keeps_gradients and not waiting_is_free(device) and skips_bad_steps(first.plain, device):
                first.plain.found_inf = (bad := ~figures.sum().isfinite()).float()
                return bad
        return not math.isfinite(sum(figures.tolist()))

    def _before_any_step(self, optimizer: Any, *_: Any) -> None:
        """An optimizer that the loop has not named must not take a bad step either."""
        if self._bad is None or threading.get_ident() != self._thread:
            return
        if any(state.includes(optimizer) for state in self._learners.optimizers):
            return
        if self._first_seen.setdefault(optimizer, self._steps) < self._steps:
            self._first_seen[optimizer] = math.inf
            refuse_unsaved(optimizer)
        if self._bad or not total_norm(gradients_of(optimizer)).isfinite():
            optimizer.zero_grad(set_to_none=True)

    def end_step(self, step: int, count: int) -> Entry:
        if not self._verdicts:
            raise InputError("the loop called run.advance without run.guard(grad_norm) in this step")
        verdicts, self._steps = [*self._verdicts, Verdict(self._sums)], self._steps + 1
        # Under fp16 the optimizer has skipped by itself, but a CPU can tell at no cost.
        known = self._bad_in_this_step or (waiting_is_free(self._accelerator.device) and bool(self._bad))
        entry = Entry(step, count, verdicts, self._learners.first.strategy.loss_scale(), known)
        if shared_scale := self._learners.models.shared_scale:
            shared_scale.update(self._bad_in_this_step)
        self._sums, self._count, self._verdicts, self._bad, self._bad_in_this_step = Sums(), None, [], None, False
        return entry
