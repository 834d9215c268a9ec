"""One model with its optimizer, guard and weight average; and their state, into a checkpoint and back."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn

from trainer.backends.accelerator import make_backend
from trainer.backends.replicated import Piece
from trainer.checkpoint import tree
from trainer.checkpoint.reader import Checkpoint
from trainer.config import Config
from trainer.errors import InputError
from trainer.messages import listing
from trainer.task import Task
from trainer.training.average import WeightAverage
from trainer.training.guard import Guard
from trainer.training.ledger import Ledger


class Learner:
    """Made before `accelerator.prepare`, and attached after it."""

    def __init__(self, accelerator: Accelerator, task: Task, config: Config) -> None:
        self.backend, self._decay = make_backend(accelerator, task.model, config), config.ema
        self._left_out = set() if task.save_frozen else self.backend.frozen
        self.ledger = Ledger(config.max_bad_steps)
        self.average: WeightAverage | None = None

    def attach(self, prepared: nn.Module, optimizer: Any) -> None:
        self.backend.attach(prepared, optimizer)
        self._first_groups = self._groups()

    def start(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint is not None:
            self._load(checkpoint)
        self.guard = Guard(self.backend)
        if self._decay:
            self.average = WeightAverage(self.backend, self.weights, self._decay)
            if checkpoint is not None:
                self.average.load(checkpoint)

    def end_step(self, step: int, count: int) -> None:
        self.ledger.add(self.guard.take_entry(step, count))
        if self.average:
            self.average.update(step)

    @contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        with self.average.in_place() if self.average else nullcontext(), self.backend.evaluating() as model:
            yield model

    def close(self) -> None:
        self.backend.close()

    def weights(self) -> dict[str, Piece]:
        return {name: piece for name, piece in self.backend.weights().items() if name not in self._left_out}

    def capture(self, tensors: dict[str, Tensor]) -> tuple[dict[str, Piece], dict[str, Any]]:
        """The large tensors as pieces, and JSON for the rest, whose small tensors go into `tensors`."""
        backend = self.backend
        pieces = {f"model/{name}": piece for name, piece in self.weights().items()}
        values: dict[str, dict[str, Any]] = {}
        for name, state in backend.optimizer_state().items():
            for key, value in state.items():
                if isinstance(value, Piece):
                    pieces[f"optimizer/{name}/{key}"] = value
                else:
                    values.setdefault(name, {})[key] = value
        # A group's settings come from the config. Only what has changed since, such as a scheduler's rate, is state.
        changed = [
            {key: value for key, value in group.items() if key not in first or _may_differ(first[key], value)}
            for group, first in zip(self._groups(), self._first_groups, strict=True)
        ]
        extra = {name: module.get_extra_state() for name, module in _with_extra_state(backend.model)}
        return pieces | (self.average.pieces() if self.average else {}), {
            "aliases": {alias: name for alias, name in backend.aliases.items() if name not in self._left_out},
            "optimizer_values": tree.encode(values, "optimizer_values", tensors),
            "optimizer_groups": tree.encode(changed, "optimizer_groups", tensors),
            "module_state": tree.encode(extra, "module_state", tensors),
            "scaler": backend.scaler_state(),
        }

    def set_weights(self, whole: dict[str, Tensor]) -> None:
        for name, piece in self.weights().items():
            if name in whole:  # an adapter's file has no buffers
                start = piece.start or 0
                piece.data.copy_(whole[name].view(-1)[start : start + piece.data.numel()].view(piece.data.shape))
        self.backend.weights_changed()

    def _load(self, checkpoint: Checkpoint) -> None:
        backend, state, weights = self.backend, checkpoint.state, self.weights()
        refuse_other_names(weights, checkpoint.names("model/"), str(checkpoint.folder))
        for name, piece in weights.items():
            checkpoint.read_into(f"model/{name}", piece)
        backend.weights_changed()
        for path in checkpoint.names("optimizer/"):
            name, key = path.rsplit("/", 1)
            stored = f"optimizer/{path}"
            checkpoint.read_into(stored, backend.optimizer_slot(name, key, checkpoint.dtype(stored)))
        for name, values in checkpoint.decode(state["optimizer_values"]).items():
            for key, value in values.items():
                backend.set_optimizer_value(name, key, value)
        changes = checkpoint.decode(state["optimizer_groups"])
        for group, changed in zip(backend.optimizer.param_groups, changes, strict=False):
            group.update(changed)
        for name, extra in checkpoint.decode(state["module_state"]).items():
            backend.model.get_submodule(name).set_extra_state(extra)
        backend.load_scaler_state(state["scaler"])

    def _groups(self) -> list[dict[str, Any]]:
        groups = self.backend.optimizer.param_groups
        return [{key: value for key, value in group.items() if key != "params"} for group in groups]


def _may_differ(first: Any, now: Any) -> bool:
    return isinstance(now, Tensor) or repr(first) != repr(now)  # a tensor can change in place


def refuse_other_names(ours: Iterable[str], theirs: Iterable[str], source: str) -> None:
    ours, theirs = set(ours), set(theirs)
    differences = [
        f"{words} {listing(sorted(names), 4)}"
        for words, names in (("lacks", ours - theirs), ("has no place here for", theirs - ours))
        if names
    ]
    if differences:
        raise InputError(f"{source} is of another model: it {' and '.join(differences)}. Build the same model")


def _with_extra_state(model: nn.Module) -> list[tuple[str, nn.Module]]:
    modules = model.named_modules()
    return [(name, module) for name, module in modules if type(module).get_extra_state is not nn.Module.get_extra_state]
