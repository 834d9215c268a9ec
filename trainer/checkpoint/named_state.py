"""Models, optimizers and other objects by name, as a snapshot and back. docs/checkpoints.md lists what it holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.scheduler import AcceleratedScheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from trainer import tree
from trainer.checkpoint.model_state import ModelState
from trainer.checkpoint.optimizer_state import OptimizerState
from trainer.checkpoint.reader import Checkpoint
from trainer.checkpoint.share import Snapshot
from trainer.errors import InputError, refuse_other_names
from trainer.formats.checkpoints import load_stored_otherwise
from trainer.parallel.piece import Piece
from trainer.parallel.ranks import Ranks
from trainer.seeding import global_state, set_global_state


@dataclass
class NamedState:
    ranks: Ranks
    device: torch.device
    models: Sequence[ModelState]
    optimizers: Sequence[OptimizerState]
    extras: Mapping[str, Any] = field(default_factory=dict)
    """The user's other objects with a state_dict. They are saved as the main process has them."""
    parts: Mapping[str, Any] = field(default_factory=dict)
    """Likewise, the caller's own records, such as the position in the data."""
    per_rank: Mapping[str, Any] = field(default_factory=dict)
    """Objects that each process saves for itself. With another number of processes they are not loaded."""

    def snapshot(self, step: int, notes: Mapping[str, Any]) -> Snapshot:
        """`notes` are further entries for state.json."""
        tensors: dict[str, Tensor] = {}
        pieces: dict[str, Piece] = {}
        state: dict[str, Any] = {"scaler": self.models[0].strategy.scaler_state(), "learners": {}, "optimizers": {}}
        for kind, members in self._by_kind().items():
            for member in members:
                own_pieces, own_state = member.capture(tensors)
                pieces |= own_pieces
                (state[kind].setdefault(member.name, {}) if member.name else state).update(own_state)
        finite = {name for name in pieces if name.startswith(("optimizer/", "optimizers/"))}
        finite |= {f"{model.prefix}model/{name}" for model in self.models for name in model.strategy.trained}
        parts, state["extras"] = _encoded(self.parts, "parts", tensors), _encoded(self.extras, "extras", tensors)
        exported = {name for name, extra in self.extras.items() if _is_a_model(extra, f"extras/{name}/", tensors)}
        state["exported"] = sorted(exported | {model.name for model in self.models if model.name and model.is_exported})

        own: dict[str, Tensor] = {}
        rng = tree.encode(global_state(self.device), f"rng/{self.ranks.rank}", own)
        rank_state = {"rng": rng} | _encoded(self.per_rank, f"ranks/{self.ranks.rank}", own)
        # The small tensors go with the JSON that names them: the main process's, and each one's generators.
        own |= tensors if self.ranks.is_main else {}
        pieces |= {name: Piece(tensor, tuple(tensor.shape), 0) for name, tensor in own.items()}
        return Snapshot(step, pieces, state, rank_state, finite, {**notes, "parts": parts})

    def _by_kind(self) -> dict[str, Sequence[Any]]:
        return {"learners": self.models, "optimizers": self.optimizers}

    def refuse_unsavable(self) -> None:
        """Now, and not at the first save."""
        for name, piece in self.snapshot(0, {}).pieces.items():
            tree.encode(piece.data, name, {})

    def load(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        models, optimizers = ({own.name: own for own in kind if own.name} for kind in self._by_kind().values())
        loaded = load_stored_otherwise(checkpoint, models, optimizers)
        theirs = {*state["learners"], *state["optimizers"], *state["extras"]}
        refuse_other_names({*models, *optimizers, *self.extras} - loaded, theirs - loaded, str(checkpoint.folder))
        if changed := self.extras.keys() ^ (state["extras"].keys() - loaded):
            raise InputError(f"{min(changed)} is prepared in one of the loop and the stored run only. Undo that")
        for kind, members in self._by_kind().items():
            for member in members:
                if member.name not in loaded:
                    member.load(checkpoint, state[kind][member.name] if member.name else state)
        self.models[0].strategy.load_scaler_state(state["scaler"])
        for name, holder in self.parts.items():
            holder.load_state_dict(checkpoint.decode(state["parts"][name]))
        self.load_extras(checkpoint)
        self._resumed = state, (checkpoint.rank_state(self.ranks.rank) or {}).get("rng")

    def load_extras(self, checkpoint: Checkpoint) -> None:
        for name, holder in self.extras.items():
            holder.load_state_dict(checkpoint.decode(checkpoint.state["extras"][name]))
        if self.per_rank and checkpoint.processes == self.ranks.size:
            own = checkpoint.rank_state(self.ranks.rank) or {}
            for name, holder in self.per_rank.items():
                holder.load_state_dict(own[name])

    def restore_switches_and_generators(self) -> None:
        """After `load`, where the loop is entered. The lines before it run on every start, and may freeze or draw."""
        state, generators = self._resumed
        for model in self.models:
            if own := state["learners"].get(model.name) if model.name else state:
                model.set_switches(own)
        if generators:
            set_global_state(generators, self.device)


def is_scheduler(thing: Any) -> bool:
    return isinstance(thing, LRScheduler | AcceleratedScheduler)


def saved_state(holder: Any) -> Any:
    state = holder.state_dict()
    if is_scheduler(holder):  # its functions are code, which the loop brings again
        return {name: value for name, value in state.items() if not callable(value)}
    return state


def _encoded(objects: Mapping[str, Any], kind: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: tree.encode(saved_state(holder), f"{kind}/{name}", tensors) for name, holder in objects.items()}


def _is_a_model(extra: Any, path: str, tensors: dict[str, Tensor]) -> bool:
    """A weight average of the user's own need not be a module."""
    if isinstance(extra, nn.Module):
        return True
    if is_scheduler(extra) or not any(name.startswith(path) for name in tensors):
        return False
    state = extra.state_dict()
    return isinstance(state, Mapping) and all(isinstance(key, str) for key in state)
