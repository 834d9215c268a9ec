"""One model with its optimizers and its weight average; and the model's state, into a checkpoint and back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trainer.checkpoint import tree
from trainer.checkpoint.export import extra_state_key, learner_prefix
from trainer.checkpoint.reader import Checkpoint
from trainer.errors import InputError
from trainer.lazy.stored import whole
from trainer.messages import listing
from trainer.parallel.buffers import saved_buffers
from trainer.parallel.piece import Piece
from trainer.parallel.strategy import Backend
from trainer.training.average import WeightAverage

if TYPE_CHECKING:
    from trainer.training.optimizer_state import OptimizerState

_SAME_MODEL = "Build the same model, or start a new run with another --out"


class Learner:
    def __init__(self, name: str, backend: Backend, save_frozen: bool = True) -> None:
        """`name` is the one in `run.restore`, and empty for the task's model."""
        self.name, self.backend, self._save_frozen = name, backend, save_frozen
        self.prefix = learner_prefix(name)
        self.optimizers: list[OptimizerState] = []
        self.average: WeightAverage | None = None
        self._first_trained = set(backend.trained)
        self._resting = {name: p for name, p in backend.parameters.items() if name not in backend.trained}
        self._first_switches = self._switches()
        self._first_shapes = {name: piece.shape for name, piece in backend.weights().items()}

    def weights(self) -> dict[str, Piece]:
        """Those that are saved."""
        left_out = set() if self._save_frozen else self.backend.frozen - self.backend.trained
        return {name: piece for name, piece in self.backend.weights().items() if name not in left_out}

    def start_average(self, decay: float, checkpoint: Checkpoint | None) -> None:
        self.average, backend = WeightAverage(self.backend, decay), self.backend
        if checkpoint is not None and (stored := checkpoint.names(f"{self.prefix}ema/")):
            self.average.include(stored)
            for name, piece in self.average.pieces.items():
                checkpoint.read_into(f"{self.prefix}ema/{name}", piece)
            return
        # Frozen weights need no average, and a mask of infinities has none.
        buffers = {name: piece for name, piece in backend.weights().items() if name not in backend.parameters}
        self.average.include(backend.trained | {name for name, piece in buffers.items() if piece.data.isfinite().all()})

    def take_up_unfrozen(self) -> set[str]:
        """The parameters that have become trainable since the last call. From now on they are trained and saved."""
        names = {name for name, parameter in self._resting.items() if parameter.requires_grad}
        if names:
            self._train_also(names)
        return names

    def _train_also(self, names: set[str]) -> None:
        self.backend.train_also(names)
        self._resting = {name: parameter for name, parameter in self._resting.items() if name not in names}
        if self.average:
            self.average.include(names)

    @contextmanager
    def evaluating(self, alone: bool) -> Iterator[nn.Module]:
        with self.average.in_place() if self.average else nullcontext(), self.backend.evaluating(alone) as model:
            yield model

    def _switches(self) -> dict[str, dict[str, bool]]:
        return {
            "requires_grad": {name: parameter.requires_grad for name, parameter in self.backend.parameters.items()},
            "training": {name: module.training for name, module in self.backend.model.named_modules()},
        }

    def set_switches(self, state: dict[str, Any]) -> None:
        """Freeze and unfreeze, and set the modes, as they were at the checkpoint."""
        if "switches" not in state:  # format 1
            return
        for name, value in (self._first_switches["requires_grad"] | state["switches"]["requires_grad"]).items():
            self.backend.parameters[name].requires_grad_(value)
        modes = self._first_switches["training"] | state["switches"]["training"]
        for name, module in self.backend.model.named_modules():
            module.training = modes.get(name, module.training)

    def capture(self, tensors: dict[str, Tensor]) -> tuple[dict[str, Piece], dict[str, Any]]:
        """The large tensors as pieces, and JSON for the rest, whose small tensors go into `tensors`."""
        backend, weights, model = self.backend, self.weights(), self.backend.model
        # A gradient is state if the loop keeps it from step to step.
        gradients = {name: Piece.of(grad.to_dense()) for name, grad in backend.gradients().items()}
        kinds = {"model": weights, "ema": self.average.pieces if self.average else {}, "gradient": gradients}
        pieces = {f"{self.prefix}{kind}/{name}": piece for kind, own in kinds.items() for name, piece in own.items()}
        extra = {name: module.get_extra_state() for name, module in _with_extra_state(model)}
        sparse = {name: getattr(*place) for name, place in saved_buffers(model).items() if name not in weights}
        return pieces, {
            "aliases": {alias: name for alias, name in backend.aliases.items() if name in weights},
            "unlisted": backend.unlisted,
            "module_state": tree.encode(extra, f"{self.prefix}module_state", tensors),
            "sparse_buffers": tree.encode(sparse, f"{self.prefix}sparse_buffers", tensors),
            "own_entries": tree.encode(self._own_entries(), f"{self.prefix}own_entries", tensors),
            "reshaped_buffers": [
                name for name, piece in weights.items() if piece.shape != self._first_shapes.get(name)
            ],
            "unfrozen": sorted(backend.trained - self._first_trained),
            "switches": {
                kind: {name: value for name, value in now.items() if value != self._first_switches[kind].get(name)}
                for kind, now in self._switches().items()
            },
        }

    def load(self, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        backend, stored = self.backend, f"{self.prefix}model/"
        source = f"{self.name} in {checkpoint.folder}" if self.name else str(checkpoint.folder)
        if unfrozen := set(state.get("unfrozen", ())) & self._resting.keys():
            self._train_also(unfrozen)
        for name in state.get("reshaped_buffers", ()):
            self._set_buffer(name, checkpoint.tensor(stored + name))
        refuse_other_names(weights := self.weights(), checkpoint.names(stored), source)
        for name, piece in weights.items():
            checkpoint.read_into(stored + name, piece)
        backend.weights_changed()
        for name in checkpoint.names(f"{self.prefix}gradient/"):
            self._load_gradient(checkpoint, name)
        for name, buffer in checkpoint.decode(state.get("sparse_buffers", {})).items():
            self._set_buffer(name, buffer)
        for name, extra in checkpoint.decode(state["module_state"]).items():
            backend.model.get_submodule(name).set_extra_state(extra)
        self._set_own_entries(checkpoint.decode(state.get("own_entries", {})))
        self.set_switches(state)

    def _own_entries(self) -> dict[str, Any]:
        state = self.backend.model.state_dict() if self.backend.own_entries else {}
        return {key: state[key] for key in self.backend.own_entries}

    def _set_own_entries(self, entries: dict[str, Any]) -> None:
        if entries:
            self.backend.model.load_state_dict(self.backend.model.state_dict() | entries)

    def _load_gradient(self, checkpoint: Checkpoint, name: str) -> None:
        if not self.backend.keeps_gradients:
            return
        parameter = self.backend.parameters[name]
        checkpoint.read_into(f"{self.prefix}gradient/{name}", Piece.of(gradient := torch.zeros_like(parameter)))
        is_sparse = getattr(self.backend.model.get_submodule(name.rpartition(".")[0]), "sparse", False) is True
        parameter.grad = gradient.to_sparse(1) if is_sparse else gradient

    def _set_buffer(self, name: str, value: Tensor) -> None:
        path, _, leaf = name.rpartition(".")
        self.backend.model.get_submodule(path).register_buffer(leaf, value.to(self.backend.accelerator.device))

    def require_the_model_of(self, given: dict[str, Any], source: str) -> None:
        """Before `set_weights`, where the script may have been edited since they were written."""
        backend, modules = self.backend, dict(self.backend.model.named_modules(remove_duplicate=False))
        given = {backend.aliases.get(key, key): value for key, value in given.items() if key not in backend.own_entries}
        placed = {name for name in given if name.rpartition(".")[0] in modules or name in backend.shapes}
        refuse_other_names(placed | (backend.trained - set(backend.unlisted)), given, source)
        for name in sorted(given.keys() & backend.parameters.keys()):
            if (stored := list(given[name].shape)) != (own := list(backend.shapes[name])):
                raise InputError(
                    f"{source} is of another model: {name} has the shape {stored} there and {own} here. {_SAME_MODEL}"
                )

    def set_weights(self, given: dict[str, Any]) -> None:
        """From a state dict of the plain model, or a part of one, as an adapter's file is."""
        backend = self.backend
        given = {backend.aliases.get(key, key): value for key, value in given.items()}
        shapes = {name: piece.shape for name, piece in backend.weights().items()}
        self._set_own_entries({key: whole(given[key]) for key in backend.own_entries if key in given})
        for name in given.keys() - backend.parameters.keys() - set(backend.own_entries):
            if not name.endswith("_extra_state") and given[name].shape != shapes.get(name):
                self._set_buffer(name, whole(given[name]))
        for name, piece in self.weights().items():
            if name in given:
                piece.fill_from(given[name])
        backend.weights_changed()
        for name, module in _with_extra_state(backend.model):
            if extra_state_key(name) in given:
                module.set_extra_state(whole(given[extra_state_key(name)]))


def refuse_other_names(ours: Iterable[str], theirs: Iterable[str], source: str) -> None:
    ours, theirs = set(ours), set(theirs)
    differences = [
        f"{words} {listing(sorted(names), 4)}"
        for words, names in (("lacks", ours - theirs), ("has no place here for", theirs - ours))
        if names
    ]
    if differences:
        raise InputError(f"{source} is of another model: it {' and '.join(differences)}. {_SAME_MODEL}")


def _with_extra_state(model: nn.Module) -> list[tuple[str, nn.Module]]:
    modules = model.named_modules()
    return [(name, module) for name, module in modules if type(module).get_extra_state is not nn.Module.get_extra_state]
