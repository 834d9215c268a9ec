"""An optimizer's state and groups, by the names of their parameters, into a checkpoint and back."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trainer import tree
from trainer.checkpoint.model_state import ModelState
from trainer.checkpoint.reader import Checkpoint
from trainer.errors import InputError
from trainer.parallel.deepspeed_plugin import FIXED_AT_THE_START
from trainer.parallel.optimizer import is_shaped_like, plain_optimizer
from trainer.parallel.piece import Piece


class OptimizerState:
    def __init__(self, name: str, optimizer: Any, models: Sequence[ModelState]) -> None:
        """The first optimizer has the empty name. `models` hold all that it trains."""
        self.name, self.plain, self._models = name, plain_optimizer(optimizer), models
        self.owners = [model for model in models if model.strategy.is_trained_by(self.plain)]
        self.strategy = (self.owners or models)[0].strategy
        self.has_own_guard = False
        self._prefix = f"optimizers/{name}/" if name else ""
        # A further model's parameters go by that model's name and their own.
        self._homes = {
            f"{model.name}/{name}" if model.name else name: (model.strategy, name)
            for model in reversed(models)
            for name in model.strategy.parameters
        }
        self._names = {id(strategy.parameters[name]): full for full, (strategy, name) in self._homes.items()}
        self._first_groups, self._first_members = self.settings(), self.members()
        self._restored_groups: list[set[int]] = []

    def settings(self) -> list[dict[str, Any]]:
        return [{key: value for key, value in group.items() if key != "params"} for group in self.plain.param_groups]

    def members(self) -> list[list[Any]]:
        """Each group's parameters by name; None for one of no model."""
        return [[self._names.get(id(parameter)) for parameter in group["params"]] for group in self.plain.param_groups]

    def capture(self, tensors: dict[str, Tensor]) -> tuple[dict[str, Piece], dict[str, Any]]:
        """The large tensors as pieces, and JSON for the rest, whose small tensors go into `tensors`."""
        pieces: dict[str, Piece] = {}
        values: dict[str, dict[str, Any]] = {}
        for model in self._models:
            for name, state in model.strategy.optimizer_state(self.plain).items():
                full = self._names[id(model.strategy.parameters[name])]
                for key, value in state.items():
                    if isinstance(value, Piece):
                        pieces[f"{self._prefix}optimizer/{full}/{key}"] = value
                    else:
                        values.setdefault(full, {})[key] = value
        # A group's settings come from the config. Only what has changed since, such as a scheduler's rate, is state.
        firsts = iter(self._first_groups)
        changed = [_changes(next(firsts, {}), group) for group in self.settings()]
        of_no_parameter = {key: value for key, value in self.plain.state.items() if not isinstance(key, Tensor)}
        members = self.members()
        return pieces, {
            "optimizer_class": type(self.plain).__name__,
            "optimizer_values": tree.encode(values, f"{self._prefix}optimizer_values", tensors),
            "optimizer_groups": tree.encode(changed, f"{self._prefix}optimizer_groups", tensors),
            "optimizer_shared": tree.encode(of_no_parameter, f"{self._prefix}optimizer_shared", tensors),
            "optimizer_members": None if members == self._first_members else members,
            "has_own_guard": self.has_own_guard,
        }

    def load(self, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        if (stored := state["optimizer_class"]) not in (None, kind := type(self.plain).__name__):
            raise InputError(
                f"{checkpoint.folder} has the state of {stored}, and {self.name or 'the optimizer'} is now {kind}. "
                "Go back to it, or start from these weights with --init-from and another --out"
            )
        if members := state["optimizer_members"]:
            self._regroup(members)
        for path in checkpoint.names(prefix := f"{self._prefix}optimizer/"):
            full, key = path.rsplit("/", 1)
            strategy, name = self._homes[full]
            slot = strategy.optimizer_slot(self.plain, name, key, checkpoint.dtype(prefix + path))
            checkpoint.read_into(prefix + path, slot)
        for full, values in checkpoint.decode(state["optimizer_values"]).items():
            strategy, name = self._homes[full]
            for key, value in values.items():
                strategy.set_optimizer_value(self.plain, name, key, value)
        for group, changed in zip(self.plain.param_groups, checkpoint.decode(state["optimizer_groups"]), strict=False):
            group.update(changed)
        self.plain.state.update(checkpoint.decode(state["optimizer_shared"]))
        self.has_own_guard = state["has_own_guard"]

    def _regroup(self, members: list[list[str]]) -> None:
        if not self.strategy.keeps_gradients:
            raise InputError(f"this run has added parameters to its optimizer. {FIXED_AT_THE_START}")
        groups, first_count = self.plain.param_groups, len(self.plain.param_groups)
        groups[:] = [groups[index] if index < first_count else {} for index in range(len(members))]
        for group, names in zip(groups, members, strict=True):
            group["params"] = [strategy.parameters[name] for strategy, name in map(self._homes.__getitem__, names)]
        self._restored_groups = [set(map(id, group["params"])) for group in groups[first_count:]]

    def set_state(self, parameter_name: str, key: str, value: Any) -> None:
        """From a whole tensor, or a plain value."""
        strategy, name = self._homes[parameter_name]
        if is_shaped_like(value, strategy.parameters[name]):
            strategy.optimizer_slot(self.plain, name, key, value.dtype).fill_from(value)
        else:
            strategy.set_optimizer_value(self.plain, name, key, value)


def _changes(first: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """A tensor can change in place, so it always counts."""
    return {
        key: value
        for key, value in now.items()
        if key not in first or isinstance(value, Tensor) or repr(first[key]) != repr(value)
    }
