"""One of a run's optimizers, and the groups that a loop adds to it on the way."""

from typing import Any

from torch import Tensor

from trainer.checkpoint.optimizer_state import OptimizerState
from trainer.errors import InputError
from trainer.parallel.deepspeed_plugin import FIXED_AT_THE_START
from trainer.parallel.optimizer import follow_replacements, plain_optimizer
from trainer.rules import current_rules
from trainer.training.learner import Learner


class TrainedOptimizer(OptimizerState):
    def __init__(self, name: str | None, given: Any, learners: list[Learner], peak_rate: float) -> None:
        """`name` is the one in `run.restore`, and None for an optimizer that is not saved."""
        self.given, self.is_saved, self._peak_rate = given, name is not None, peak_rate
        self._scale_rates(plain_optimizer(given).param_groups)
        super().__init__(name or "", given, learners)
        self._checked_groups = len(self.plain.param_groups)
        for learner in learners:
            if learner in self.owners:
                learner.optimizers.append(self)

    def includes(self, optimizer: Any) -> bool:
        """Whether it is this one, a wrapper of it, or a part of it."""
        own = self.plain.param_groups
        return optimizer is self.plain or any(group is mine for group in optimizer.param_groups for mine in own)

    def holds(self, parameter: Tensor) -> bool:
        return any(held is parameter for group in self.plain.param_groups for held in group["params"])

    def add_group(self, group: dict[str, Any]) -> None:
        given = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        held = {id(item[1] if isinstance(item, tuple) else item) for item in given}
        if held in self._restored_groups:  # a loop that catches up with its step after a resume
            return
        if "lr_scale" in self.plain.param_groups[0]:
            group = {"lr_scale": float(group.get("lr", self._peak_rate)) / self._peak_rate} | group
        self.plain.add_param_group(group | {"params": given})
        self.check_new_groups()

    def check_new_groups(self) -> None:
        """Also those that were added to torch's optimizer itself."""
        if len(self.plain.param_groups) == self._checked_groups:
            return
        if not self.strategy.keeps_gradients:
            raise InputError(f"a parameter group was added during the run. {FIXED_AT_THE_START}")
        self._checked_groups = len(self.plain.param_groups)
        self._scale_rates(self.plain.param_groups)
        follow_replacements(self.plain)
        if any(None in names for names in self.members()):
            raise InputError(
                "a group added during the run holds a parameter of no saved model, so a resume could not bring it "
                "back. Build that layer at the start, frozen, in the task's model or one named in run.restore"
            )

    def _scale_rates(self, groups: list[dict[str, Any]]) -> None:
        """For groups that were added after `make_optimizer`."""
        for group in groups if "lr_scale" in groups[0] else ():
            group.setdefault("lr_scale", float(group["lr"]) / self._peak_rate)


def refuse_unsaved(optimizer: Any) -> None:
    current_rules().refuse(
        f"a resume would start the loop's {type(plain_optimizer(optimizer)).__name__} anew. Add it and its model to "
        "run.restore, as in critic=critic, critic_optimizer=other"
    )
