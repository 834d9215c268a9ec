"""Looks for what must not be saved, and for edits of the loop that a resume could not repeat."""

import torch

from trainer.messages import warn
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import Backend
from trainer.training.frozen import norms
from trainer.training.learners import Learners
from trainer.training.schedulers import RateWatch, follow_added_groups, warn_of_schedulers
from trainer.training.step_log import StepLog


class LoopChecks:
    def __init__(self, learners: Learners, ledger: StepLog, steps: int | None, ranks: Ranks) -> None:
        self._learners, self._step_log, self._steps, self._ranks = learners, ledger, steps, ranks
        self._warned: set[str] = set()
        self._rates = RateWatch(learners.extras)
        self._unsaved: dict[Backend, torch.Tensor] = {}

    def start(self) -> None:
        learners = self._learners
        known = [*(learner.backend for learner in learners.all), *learners.frozen.backends.values()]
        self._unsaved = {backend: norms(backend) for backend in learners.models.backends if backend not in known}
        follow_added_groups(learners.extras.values())

    def before_the_step(self) -> None:
        if self._learners.extras:
            follow_added_groups(self._learners.extras.values())
            self._rates.before_the_step()

    def after_the_first_step(self, shipped_loop: bool) -> None:
        self._look_at_the_models()
        if not shipped_loop:
            optimizers = [held for state in self._learners.optimizers for held in (state.given, state.plain)]
            warn_of_schedulers(optimizers, self._learners.extras, self._ranks.size)

    def before_a_checkpoint(self, step: int) -> None:
        self._step_log.settle()
        if step == self._steps:
            self._step_log.refuse_if_nothing_was_learnt(step)
        self._look_at_the_models()

    def _look_at_the_models(self) -> None:
        """It waits for the device, so it is done after the first step and for each checkpoint only."""
        self._learners.frozen.refuse_changes()
        for backend, before in list(self._unsaved.items()):
            if not torch.equal(norms(backend), before):
                del self._unsaved[backend]
                kind = type(backend.model).__name__
                warn(f"a resume would lose the loop's changes to its {kind}. Name it in run.restore")
        for learner in self._learners.all:
            self._ranks.each(learner.backend.refuse_outside_changes)
        for learner in self._learners.all if self._ranks.size > 1 else ():
            if learner.backend.sharded or learner.name in self._warned:
                continue
            own = norms(learner.backend)
            first = torch.tensor(self._ranks.on_main(own.tolist))
            if not self._ranks.everywhere(own.shape == first.shape and torch.allclose(own, first, rtol=1e-6)):
                self._warned.add(learner.name)
                warn(
                    f"{learner.name or 'the model'} differs between the processes, so this run follows its launch and "
                    "cannot resume exactly. Call the module that accelerator.prepare returns, and change weights "
                    "alike on all processes"
                )
