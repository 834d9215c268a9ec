"""All of a run's state, as a snapshot and back from a checkpoint. docs/checkpoints.md lists what it holds."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from trainer.checkpoint import tree
from trainer.checkpoint.manifest import FORMAT
from trainer.checkpoint.reader import Checkpoint
from trainer.checkpoint.share import Snapshot
from trainer.config import settings
from trainer.errors import InputError
from trainer.formats import checkpoints
from trainer.parallel.piece import Piece
from trainer.run.clock import Clock
from trainer.run.logger import RunLogger
from trainer.run.opening import OpenRun
from trainer.seeding import global_state, set_global_state
from trainer.training.learner import Learner, refuse_other_names
from trainer.training.learners import Learners
from trainer.training.schedulers import is_scheduler, saved_state


class RunState:
    def __init__(
        self, opened: OpenRun, clock: Clock, learners: Learners, logger: RunLogger, parts: dict[str, Any]
    ) -> None:
        """`parts` are the run's own objects with a state_dict."""
        self._opened, self._clock, self._learners, self._logger, self._parts = opened, clock, learners, logger, parts
        self._switches: list[tuple[Learner, dict[str, Any]]] = []
        self._generators: dict[str, Any] | None = None

    def snapshot(self) -> Snapshot:
        learners, ranks, clock = self._learners, self._opened.ranks, self._clock
        tensors: dict[str, Tensor] = {}
        pieces: dict[str, Piece] = {}
        state: dict[str, Any] = {
            "format": FORMAT,
            "step": clock.step,
            "evaluation_owed": clock.evaluation_owed,
            "lines_of_this_step": self._logger.lines_of(clock.step),
            "lines_before": self._logger.lines_before(clock.step),
            "settings": settings(self._opened.setup.config),
            "scaler": learners.first.backend.scaler_state(),
            "learners": {},
            "optimizers": {},
        }
        saved: dict[str, Any] = {"learners": learners.all, "optimizers": self._saved_optimizers()}
        for kind, members in saved.items():
            for member in members:
                own_pieces, own_state = member.capture(tensors)
                pieces |= own_pieces
                (state[kind].setdefault(member.name, {}) if member.name else state).update(own_state)
        finite = {name for name in pieces if name.startswith(("optimizer/", "optimizers/"))}
        finite |= {f"{learner.prefix}model/{name}" for learner in learners.all for name in learner.backend.trained}
        for kind, objects in (("parts", self._parts), ("extras", learners.extras)):
            state[kind] = {name: tree.encode(saved_state(o), f"{kind}/{name}", tensors) for name, o in objects.items()}
        exported = (name for name, extra in learners.extras.items() if _is_a_model(extra, f"extras/{name}/", tensors))
        state["exported"] = sorted(learners.models_by_name.union(exported))

        own: dict[str, Tensor] = {}
        rng = tree.encode(global_state(self._opened.accelerator.device), f"rng/{ranks.rank}", own)
        # The small tensors go with the JSON that names them: the main process's, and each one's generators.
        own |= tensors if ranks.is_main else {}
        pieces |= {name: Piece(tensor, tuple(tensor.shape), 0) for name, tensor in own.items()}
        return Snapshot(clock.step, pieces, state, {"rng": rng}, finite)

    def _saved_optimizers(self) -> list[Any]:
        return [optimizer for optimizer in self._learners.optimizers if optimizer.name is not None]

    def refuse_unsavable(self) -> None:
        """Now, and not at the first save."""
        for name, piece in self.snapshot().pieces.items():
            tree.encode(piece.data, name, {})

    def load(self, checkpoint: Checkpoint) -> None:
        learners, state = self._learners, checkpoint.state
        if state["format"] == 1:
            checkpoints.migrate(checkpoint, learners)
        else:
            theirs = [*state["learners"], *state["optimizers"], *state["extras"]]
            ours = [member.name for member in (*learners.all[1:], *self._saved_optimizers()[1:])]
            refuse_other_names([*ours, *learners.extras], theirs, str(checkpoint.folder))
            if changed := learners.extras.keys() ^ state["extras"].keys():
                raise InputError(f"{min(changed)} is prepared in one of the loop and the stored run only. Undo that")
        for learner in learners.all:
            if own := state["learners"].get(learner.name) if learner.name else state:
                learner.load(checkpoint, own)
                self._switches.append((learner, own))
        for optimizer in self._saved_optimizers():
            if own := state["optimizers"].get(optimizer.name) if optimizer.name else state:
                optimizer.load(checkpoint, own)
        learners.first.backend.load_scaler_state(state["scaler"])
        for kind, objects in (("parts", self._parts), ("extras", learners.extras)):
            for name, holder in objects.items():
                holder.load_state_dict(checkpoint.decode(state[kind][name]))
        self._clock.step, self._clock.evaluation_owed = state["step"], state["evaluation_owed"]
        self._generators = (checkpoint.rank_state(self._opened.ranks.rank) or {}).get("rng")

    def enter_the_loop(self) -> None:
        """The lines between `run.restore` and the loop run on every start. What they draw or freeze must not last."""
        for learner, state in self._switches:
            learner.set_switches(state)
        if self._generators:
            set_global_state(self._generators, self._opened.accelerator.device)


def _is_a_model(extra: Any, path: str, tensors: dict[str, Tensor]) -> bool:
    """A weight average of the user's own need not be a module."""
    if isinstance(extra, nn.Module):
        return True
    if is_scheduler(extra) or not any(name.startswith(path) for name in tensors):
        return False
    state = extra.state_dict()
    return isinstance(state, Mapping) and all(isinstance(key, str) for key in state)
