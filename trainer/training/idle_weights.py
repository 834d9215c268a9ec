"""Weights that get a gradient and have no optimizer. They would never learn, and no one would be told."""

from torch import Tensor, nn

from trainer.errors import listing
from trainer.rules import current_rules
from trainer.task import Task
from trainer.training.helpers import helpers_of
from trainer.training.learners import Learners
from trainer.training.loss import graph_of


class IdleWeights:
    def __init__(self, task: Task, learners: Learners) -> None:
        self._task, self._learners = task, learners
        self._used: list[nn.Parameter] = []

    def note_those_in(self, loss: Tensor) -> None:
        leaves = (getattr(node, "variable", None) for node in graph_of(loss))
        self._used = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]

    def refuse(self) -> None:
        """After the first step, when the loop has cleared the gradients of all that it trains."""
        learners, used, self._used = self._learners, self._used, []
        groups = (group for state in learners.optimizers for group in state.plain.param_groups)
        held = {parameter for group in groups for parameter in group["params"]}
        others = [*helpers_of(self._task), *(strategy.model for strategy in learners.models.strategies[1:])]
        # A model in eval mode, such as that of a perceptual loss, is not meant to learn.
        held.update(parameter for model in others if not model.training for parameter in model.parameters())
        held.update(p for own in learners.models.strategies if not own.keeps_gradients for p in own.parameters.values())
        own = learners.first.strategy.parameters
        if not (idle := {p for p in (*used, *own.values()) if p not in held and p.grad is not None}):
            return
        if names := [name for name, parameter in own.items() if parameter in idle]:
            remedy = "Give it to the optimizer, or freeze it with requires_grad_(False)"
        elif names := [f"{type(m).__name__}'s {n}" for m in others for n, p in m.named_parameters() if p in idle]:
            remedy = (
                "To train and save that module, give the task modules=[it]. Otherwise freeze it, or call its eval()"
            )
        else:
            names = [f"a weight of the shape {list(parameter.shape)}" for parameter in used if parameter in idle]
            remedy = (
                "Register it in the model, where a plain list needs to be an nn.ModuleList, or put it into one of the "
                "task's modules=[...]"
            )
        current_rules().refuse(
            f"{listing(names, 3)} gets a gradient and has no optimizer, so it never learns. {remedy}"
        )
