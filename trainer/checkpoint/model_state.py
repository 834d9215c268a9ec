"""A model's state, into a checkpoint and back."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer import tree
from trainer.checkpoint.export import extra_state_key, learner_prefix
from trainer.checkpoint.reader import Checkpoint
from trainer.errors import SAME_MODEL, InputError, refuse_other_names
from trainer.lazy.stored import whole
from trainer.parallel.buffers import saved_buffers
from trainer.parallel.piece import Piece
from trainer.parallel.strategy import Strategy


class ModelState:
    is_exported = True
    """Whether `model/` gets it."""

    def __init__(self, name: str, strategy: Strategy, save_frozen: bool = True) -> None:
        """The first model has the empty name."""
        self.name, self.strategy, self._save_frozen = name, strategy, save_frozen
        self.prefix = learner_prefix(name)
        self._first_trained = set(strategy.trained)
        self._resting = {name: p for name, p in strategy.parameters.items() if name not in strategy.trained}
        self._first_switches = self._switches()
        self._first_shapes = {name: piece.shape for name, piece in strategy.weights().items()}

    def weights(self) -> dict[str, Piece]:
        """Those that are saved."""
        left_out = set() if self._save_frozen else self.strategy.frozen - self.strategy.trained
        return {name: piece for name, piece in self.strategy.weights().items() if name not in left_out}

    def averaged_weights(self) -> dict[str, Piece]:
        return {}

    def _train_also(self, names: set[str]) -> None:
        self.strategy.train_also(names)
        self._resting = {name: parameter for name, parameter in self._resting.items() if name not in names}

    def _switches(self) -> dict[str, dict[str, bool]]:
        return {
            "requires_grad": {name: parameter.requires_grad for name, parameter in self.strategy.parameters.items()},
            "training": {name: module.training for name, module in self.strategy.model.named_modules()},
        }

    def set_switches(self, state: dict[str, Any]) -> None:
        """Freeze and unfreeze, and set the modes, as they were at the checkpoint."""
        if state["switches"] is None:
            return
        for name, value in (self._first_switches["requires_grad"] | state["switches"]["requires_grad"]).items():
            self.strategy.parameters[name].requires_grad_(value)
        modes = self._first_switches["training"] | state["switches"]["training"]
        for name, module in self.strategy.model.named_modules():
            module.training = modes.get(name, module.training)

    def capture(self, tensors: dict[str, Tensor]) -> tuple[dict[str, Piece], dict[str, Any]]:
        """The large tensors as pieces, and JSON for the rest, whose small tensors go into `tensors`."""
        strategy, weights, model = self.strategy, self.weights(), self.strategy.model
        # A gradient is state if the loop keeps it from step to step.
        gradients = {name: Piece.of(grad.to_dense()) for name, grad in strategy.gradients().items()}
        kinds = {"model": weights, "ema": self.averaged_weights(), "gradient": gradients}
        pieces = {f"{self.prefix}{kind}/{name}": piece for kind, own in kinds.items() for name, piece in own.items()}
        extra = {name: module.get_extra_state() for name, module in _with_extra_state(model)}
        sparse = {name: getattr(*place) for name, place in saved_buffers(model).items() if name not in weights}
        return pieces, {
            "aliases": {alias: name for alias, name in strategy.names.aliases.items() if name in weights},
            "unlisted": strategy.names.unlisted,
            "module_state": tree.encode(extra, f"{self.prefix}module_state", tensors),
            "sparse_buffers": tree.encode(sparse, f"{self.prefix}sparse_buffers", tensors),
            "own_entries": tree.encode(self._own_entries(), f"{self.prefix}own_entries", tensors),
            "reshaped_buffers": [
                name for name, piece in weights.items() if piece.shape != self._first_shapes.get(name)
            ],
            "unfrozen": sorted(strategy.trained - self._first_trained),
            "switches": {
                kind: {name: value for name, value in now.items() if value != self._first_switches[kind].get(name)}
                for kind, now in self._switches().items()
            },
        }

    def load(self, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        strategy, stored = self.strategy, f"{self.prefix}model/"
        source = f"{self.name} in {checkpoint.folder}" if self.name else str(checkpoint.folder)
        if unfrozen := set(state["unfrozen"]) & self._resting.keys():
            self._train_also(unfrozen)
        for name in state["reshaped_buffers"]:
            self._set_buffer(name, checkpoint.tensor(stored + name))
        refuse_other_names(weights := self.weights(), checkpoint.names(stored), source)
        for name, piece in weights.items():
            checkpoint.read_into(stored + name, piece)
        strategy.weights_changed()
        for name in checkpoint.names(f"{self.prefix}gradient/"):
            self._load_gradient(checkpoint, name)
        for name, buffer in checkpoint.decode(state["sparse_buffers"]).items():
            self._set_buffer(name, buffer)
        for name, extra in checkpoint.decode(state["module_state"]).items():
            strategy.model.get_submodule(name).set_extra_state(extra)
        self._set_own_entries(checkpoint.decode(state["own_entries"]))
        self.set_switches(state)

    def _own_entries(self) -> dict[str, Any]:
        state = self.strategy.model.state_dict() if self.strategy.names.own_entries else {}
        return {key: state[key] for key in self.strategy.names.own_entries}

    def _set_own_entries(self, entries: dict[str, Any]) -> None:
        if entries:
            self.strategy.model.load_state_dict(self.strategy.model.state_dict() | entries)

    def _load_gradient(self, checkpoint: Checkpoint, name: str) -> None:
        if not self.strategy.keeps_gradients:
            return
        parameter = self.strategy.parameters[name]
        checkpoint.read_into(f"{self.prefix}gradient/{name}", Piece.of(gradient := torch.zeros_like(parameter)))
        is_sparse = getattr(self.strategy.model.get_submodule(name.rpartition(".")[0]), "sparse", False) is True
        parameter.grad = gradient.to_sparse(1) if is_sparse else gradient

    def _set_buffer(self, name: str, value: Tensor) -> None:
        path, _, leaf = name.rpartition(".")
        self.strategy.model.get_submodule(path).register_buffer(leaf, value.to(self.strategy.accelerator.device))

    def require_the_model_of(self, given: dict[str, Any], source: str) -> None:
        """Before `set_weights`, where the script may have been edited since they were written."""
        strategy, modules = self.strategy, dict(self.strategy.model.named_modules(remove_duplicate=False))
        given = {
            strategy.names.aliases.get(key, key): value
            for key, value in given.items()
            if key not in strategy.names.own_entries
        }
        placed = {name for name in given if name.rpartition(".")[0] in modules or name in strategy.shapes}
        refuse_other_names(placed | (strategy.trained - set(strategy.names.unlisted)), given, source)
        for name in sorted(given.keys() & strategy.parameters.keys()):
            if (stored := list(given[name].shape)) != (own := list(strategy.shapes[name])):
                raise InputError(
                    f"{source} is of another model: {name} has the shape {stored} there and {own} here. {SAME_MODEL}"
                )

    def set_weights(self, given: dict[str, Any]) -> None:
        """From a state dict of the plain model, or a part of one, as an adapter's file is."""
        strategy = self.strategy
        given = {strategy.names.aliases.get(key, key): value for key, value in given.items()}
        shapes = {name: piece.shape for name, piece in strategy.weights().items()}
        self._set_own_entries({key: whole(given[key]) for key in strategy.names.own_entries if key in given})
        for name in given.keys() - strategy.parameters.keys() - set(strategy.names.own_entries):
            if not name.endswith("_extra_state") and given[name].shape != shapes.get(name):
                self._set_buffer(name, whole(given[name]))
        for name, piece in self.weights().items():
            if name in given:
                piece.fill_from(given[name])
        strategy.weights_changed()
        for name, module in _with_extra_state(strategy.model):
            if extra_state_key(name) in given:
                module.set_extra_state(whole(given[extra_state_key(name)]))


def _with_extra_state(model: nn.Module) -> list[tuple[str, nn.Module]]:
    modules = model.named_modules()
    return [(name, module) for name, module in modules if type(module).get_extra_state is not nn.Module.get_extra_state]
