"""Looks for what must not be saved, and for edits of the loop that a resume could not repeat."""

import torch
from torch import nn

from trainer.config import Config
from trainer.data.fingerprint import digest
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import Strategy
from trainer.rules import current_rules
from trainer.task import Task
from trainer.training.frozen import norms
from trainer.training.helpers import changeable_buffers, helpers_of
from trainer.training.idle_weights import IdleWeights
from trainer.training.learners import Learners
from trainer.training.optim import learning_rate
from trainer.training.schedulers import (
    RateWatch,
    follow_added_groups,
    refuse_prepared_schedulers,
    refuse_unsaved_schedulers,
)
from trainer.training.step_log import StepLog


class LoopChecks:
    def __init__(self, task: Task, learners: Learners, step_log: StepLog, config: Config, ranks: Ranks) -> None:
        self._learners, self._step_log, self._config, self._ranks = learners, step_log, config, ranks
        self._has_looked_for_schedulers = False
        self._warned: set[str] = set()
        self._task, self._helpers_buffers = task, dict[nn.Module, str]()
        self.idle_weights = IdleWeights(task, learners)
        self._rates = RateWatch(learners.extras)
        self._unsaved: dict[Strategy, torch.Tensor] = {}

    def start(self) -> None:
        learners = self._learners
        known = [*(learner.strategy for learner in learners.all), *learners.frozen.strategies.values()]
        self._unsaved = {strategy: norms(strategy) for strategy in learners.models.strategies if strategy not in known}
        follow_added_groups(learners.extras.values())
        saved = [*(strategy.model for strategy in learners.models.strategies), *learners.extras.values()]
        parts = {part for model in saved if isinstance(model, nn.Module) for part in model.modules()}
        helpers = (helper for helper in helpers_of(self._task) if parts.isdisjoint(helper.modules()))
        self._helpers_buffers = {helper: digest(changeable_buffers(helper).values()) for helper in helpers}

    def before_the_step(self, step: int) -> None:
        if not self._has_looked_for_schedulers and not self._follows_the_schedule(step):
            self._has_looked_for_schedulers = True  # once, since it searches all objects
            optimizers = [held for state in self._learners.optimizers for held in (state.given, state.plain)]
            refuse_unsaved_schedulers(optimizers, self._learners.extras)
        if self._learners.extras:
            follow_added_groups(self._learners.extras.values())
            self._rates.before_the_step()

    def _follows_the_schedule(self, step: int) -> bool:
        rate = learning_rate(step, self._config)
        groups = (group for state in self._learners.optimizers for group in state.given.param_groups)
        return all(isinstance(g["lr"], float) and g["lr"] == rate * g.get("lr_scale", 1) for g in groups)

    def after_the_first_step(self) -> None:
        self._ranks.each(self.idle_weights.refuse)
        self._ranks.each(self._refuse_changed_helpers)
        self._check_the_models()
        refuse_prepared_schedulers(self._learners.extras, self._ranks.size)

    def _refuse_changed_helpers(self) -> None:
        for helper, before in self._helpers_buffers.items():
            if digest(changeable_buffers(helper).values()) != before:
                current_rules().refuse(
                    f"the loss changes the buffers of its {type(helper).__name__}, and a resume would lose that. To "
                    "save that module, give the task modules=[it]"
                )

    def before_a_checkpoint(self, step: int) -> None:
        self._step_log.flush_pending_steps()
        if step == self._config.steps:
            self._step_log.refuse_if_nothing_was_learnt(step)
        self._check_the_models()

    def _check_the_models(self) -> None:
        """It waits for the device, so it is done after the first step and for each checkpoint only."""
        self._learners.frozen.refuse_changes()
        for strategy, before in list(self._unsaved.items()):
            if not torch.equal(norms(strategy), before):
                del self._unsaved[strategy]
                kind = type(strategy.model).__name__
                current_rules().refuse(f"a resume would lose the loop's changes to its {kind}. Name it in run.restore")
        for learner in self._learners.all:
            self._ranks.each(learner.strategy.refuse_outside_changes)
        for learner in self._learners.all if self._ranks.size > 1 else ():
            if learner.strategy.sharded or learner.name in self._warned:
                continue
            own = norms(learner.strategy)
            first = torch.tensor(self._ranks.on_main(own.tolist))
            if not self._ranks.everywhere(own.shape == first.shape and torch.allclose(own, first, rtol=1e-6)):
                self._warned.add(learner.name)
                current_rules().refuse(
                    f"{learner.name or 'the model'} differs between the processes, so this run follows its launch and "
                    "cannot resume exactly. Call the module that accelerator.prepare returns, and change weights "
                    "alike on all processes"
                )
