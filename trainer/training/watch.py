"""Notices the edits of a loop that a run cannot repeat, and says so."""

import torch

from trainer.backends.ranks import Ranks
from trainer.messages import warn
from trainer.training.frozen import norms
from trainer.training.learners import Learners
from trainer.training.schedulers import RateWatch, warn_of_schedulers


class Watch:
    def __init__(self, learners: Learners, ranks: Ranks) -> None:
        self._learners, self._ranks = learners, ranks
        self._warned: set[str] = set()
        self.before_the_step = RateWatch(learners.extras).before_the_step

    def after_the_first_step(self, shipped_loop: bool) -> None:
        self.look_at_the_models()
        if not shipped_loop:
            optimizers = [held for state in self._learners.optimizers for held in (state.given, state.plain)]
            warn_of_schedulers(optimizers, self._learners.extras, self._ranks.size)

    def look_at_the_models(self) -> None:
        """It waits for the device, so it is done after the first step and for each checkpoint only."""
        self._learners.frozen.refuse_changes()
        for learner in self._learners.all if self._ranks.size > 1 else ():
            if learner.backend.sharded or learner.name in self._warned:
                continue
            first, *others = (torch.tensor(found) for found in self._ranks.gather(norms(learner.backend).tolist()))
            if any(other.shape != first.shape or not torch.allclose(other, first, rtol=1e-6) for other in others):
                self._warned.add(learner.name)
                warn(
                    f"{learner.name or 'the model'} differs between the processes, so this run follows its launch and "
                    "cannot resume exactly. Pass every trained module through accelerator.prepare, and call what that "
                    "returns"
                )
