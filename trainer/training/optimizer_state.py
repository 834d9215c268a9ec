"""An optimizer's state and groups, by the names of their parameters, into a checkpoint and back."""

from typing import Any

from torch import Tensor

from trainer.checkpoint import tree
from trainer.checkpoint.reader import Checkpoint
from trainer.config import Config
from trainer.errors import InputError
from trainer.messages import warn
from trainer.parallel.deepspeed import SETTLED
from trainer.parallel.models import plain_optimizer
from trainer.parallel.piece import Piece
from trainer.parallel.strategy import Backend, follow_replacements, is_like
from trainer.training.learner import Learner


class OptimizerState:
    def __init__(self, name: str | None, given: Any, learners: list[Learner], config: Config) -> None:
        """`name` is the one in `run.restore`: empty for the first optimizer, and None for one that is not saved."""
        self.name, self.given, self.plain, self._config = name, given, plain_optimizer(given), config
        self._learners = learners
        owners = [learner for learner in learners if learner.backend.is_trained_by(self.plain)]
        for learner in owners:
            learner.optimizers.append(self)
        self.backend: Backend = (owners or learners)[0].backend
        self.has_own_guard = False
        self._prefix = f"optimizers/{name}/" if name else ""
        # A further model's parameters go by that model's name and their own.
        self._places = {
            f"{learner.name}/{name}" if learner.name else name: (learner.backend, name)
            for learner in reversed(learners)
            for name in learner.backend.parameters
        }
        self._names = {id(backend.parameters[name]): full for full, (backend, name) in self._places.items()}
        for group in self.plain.param_groups if "lr_scale" in self.plain.param_groups[0] else ():
            group.setdefault("lr_scale", float(group["lr"]) / config.lr)  # one that was added after make_optimizer
        self._first_groups, self._first_members = self._settings(), self._members()
        self._restored_groups: list[set[int]] = []

    def includes(self, optimizer: Any) -> bool:
        """Whether it is this one, a wrapper of it, or a part of it."""
        own = self.plain.param_groups
        return optimizer is self.plain or any(group is mine for group in optimizer.param_groups for mine in own)

    def holds(self, parameter: Tensor) -> bool:
        return any(held is parameter for group in self.plain.param_groups for held in group["params"])

    def add_param_group(self, group: dict[str, Any]) -> None:
        """Stands in for the optimizer's own method while the run lasts."""
        if not self.backend.keeps_gradients:
            raise InputError(f"a parameter group was added during the run. {SETTLED}")
        given = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        held = {id(item[1] if isinstance(item, tuple) else item) for item in given}
        if held in self._restored_groups:  # a loop that catches up with its step after a resume
            return
        if "lr_scale" in self.plain.param_groups[0]:
            group = {"lr_scale": float(group.get("lr", self._config.lr)) / self._config.lr} | group
        type(self.plain).add_param_group(self.plain, group | {"params": given})
        follow_replacements(self.plain)
        if None in self._members()[-1]:
            raise InputError(
                "a group added during the run holds a parameter of no saved model, so a resume could not bring it "
                "back. Build that layer at the start, frozen, in the task's model or one named in run.restore"
            )

    def _settings(self) -> list[dict[str, Any]]:
        return [{key: value for key, value in group.items() if key != "params"} for group in self.plain.param_groups]

    def _members(self) -> list[list[Any]]:
        return [[self._names.get(id(parameter)) for parameter in group["params"]] for group in self.plain.param_groups]

    def capture(self, tensors: dict[str, Tensor]) -> tuple[dict[str, Piece], dict[str, Any]]:
        """The large tensors as pieces, and JSON for the rest, whose small tensors go into `tensors`."""
        pieces: dict[str, Piece] = {}
        values: dict[str, dict[str, Any]] = {}
        for learner in self._learners:
            for name, state in learner.backend.optimizer_state(self.plain).items():
                full = self._names[id(learner.backend.parameters[name])]
                for key, value in state.items():
                    if isinstance(value, Piece):
                        pieces[f"{self._prefix}optimizer/{full}/{key}"] = value
                    else:
                        values.setdefault(full, {})[key] = value
        # A group's settings come from the config. Only what has changed since, such as a scheduler's rate, is state.
        firsts = iter(self._first_groups)
        changed = [_changes(next(firsts, {}), group) for group in self._settings()]
        of_no_parameter = {key: value for key, value in self.plain.state.items() if not isinstance(key, Tensor)}
        members = self._members()
        return pieces, {
            "optimizer_class": type(self.plain).__name__,
            "optimizer_values": tree.encode(values, f"{self._prefix}optimizer_values", tensors),
            "optimizer_groups": tree.encode(changed, f"{self._prefix}optimizer_groups", tensors),
            "optimizer_shared": tree.encode(of_no_parameter, f"{self._prefix}optimizer_shared", tensors),
            "optimizer_members": None if members == self._first_members else members,
            "has_own_guard": self.has_own_guard,
        }

    def load(self, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        if (stored := state.get("optimizer_class", kind := type(self.plain).__name__)) != kind:
            raise InputError(
                f"{checkpoint.folder} has the state of {stored}, and {self.name or 'the optimizer'} is now {kind}. "
                "Go back to it, or start from these weights with --init-from and another --out"
            )
        if members := state.get("optimizer_members"):
            self._regroup(members)
        for path in checkpoint.names(prefix := f"{self._prefix}optimizer/"):
            full, key = path.rsplit("/", 1)
            backend, name = self._places[full]
            slot = backend.optimizer_slot(self.plain, name, key, checkpoint.dtype(prefix + path))
            checkpoint.read_into(prefix + path, slot)
        for full, values in checkpoint.decode(state["optimizer_values"]).items():
            backend, name = self._places[full]
            for key, value in values.items():
                backend.set_optimizer_value(self.plain, name, key, value)
        for group, changed in zip(self.plain.param_groups, checkpoint.decode(state["optimizer_groups"]), strict=False):
            group.update(changed)
        self.plain.state.update(checkpoint.decode(state.get("optimizer_shared", {})))
        self.has_own_guard = state.get("has_own_guard", False)

    def _regroup(self, members: list[list[str]]) -> None:
        if not self.backend.keeps_gradients:
            raise InputError(f"this run has added parameters to its optimizer. {SETTLED}")
        groups, first_count = self.plain.param_groups, len(self.plain.param_groups)
        groups[:] = [groups[index] if index < first_count else {} for index in range(len(members))]
        for group, names in zip(groups, members, strict=True):
            group["params"] = [backend.parameters[name] for backend, name in map(self._places.__getitem__, names)]
        self._restored_groups = [set(map(id, group["params"])) for group in groups[first_count:]]

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """torch's own form, in which format 1 kept a further optimizer."""
        if not self.backend.keeps_gradients:
            raise InputError(f"{self.name} was saved by release 1. Go on to the next checkpoint without DeepSpeed")
        for group, names, saved in zip(self.plain.param_groups, self._members(), stored["param_groups"], strict=True):
            group.update({key: value for key, value in saved.items() if key != "params"})
            for full, number in zip(names, saved["params"], strict=True):
                backend, name = self._places[full]
                for key, value in stored["state"].get(number, {}).items():
                    if is_like(value, backend.parameters[name]):
                        backend.optimizer_slot(self.plain, name, key, value.dtype).fill_from(value)
                    else:
                        backend.set_optimizer_value(self.plain, name, key, value)


def warn_of_unsaved(optimizer: Any) -> None:
    warn(
        f"a resume would start the loop's {type(plain_optimizer(optimizer)).__name__} anew. Add it and its model to "
        "run.restore, as in critic=critic, critic_optimizer=other"
    )


def _changes(first: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """A tensor can change in place, so it always counts."""
    return {
        key: value
        for key, value in now.items()
        if key not in first or isinstance(value, Tensor) or repr(first[key]) != repr(value)
    }
