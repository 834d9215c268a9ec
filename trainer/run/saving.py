"""All of a run's state, into checkpoints and back."""

from contextlib import suppress
from typing import Any, Self

from torch import Tensor

from trainer.backends.ranks import Ranks
from trainer.backends.replicated import Piece
from trainer.checkpoint import disk, store, tree
from trainer.checkpoint.manifest import FORMAT
from trainer.checkpoint.reader import Checkpoint
from trainer.checkpoint.writer import Snapshot, Writer
from trainer.config import Config, settings
from trainer.errors import InputError
from trainer.report.metrics import METRICS
from trainer.run.clock import Clock
from trainer.run.folder import RunFolder
from trainer.run.opening import Opened
from trainer.seeding import global_state, set_global_state
from trainer.training.learner import Learner, refuse_other_names
from trainer.training.schedulers import review_schedulers


def checkpoint_to_resume(folder: RunFolder, config: Config, ranks: Ranks) -> Checkpoint | None:
    path = store.newest_sound(folder.checkpoints, ranks)
    if path is None:
        if ranks.on_main(folder.has_progress):
            raise InputError(
                f"the run in {folder.path} had checkpoints, and none is left. Nothing was changed. "
                "Put one back, or start anew with another --out"
            )
        return None
    checkpoint = Checkpoint(path)
    if (step := checkpoint.state["step"]) > (config.steps or 0):
        raise InputError(f"the run is at step {step}, past --steps {config.steps}. Raise it")
    return checkpoint


class Saver:
    def __init__(self, opened: Opened, clock: Clock, learner: Learner, parts: dict[str, Any]) -> None:
        """`parts` are the run's own objects with a state_dict."""
        self._opened, self._clock, self._learner = opened, clock, learner
        self._folder, self._config, self._ranks = opened.folder, opened.setup.config, opened.ranks
        self._objects: dict[str, dict[str, Any]] = {"parts": parts, "extras": {}}
        self._writer = Writer(opened.folder.checkpoints)
        self._saved_step = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        """A checkpoint on its way is the best thing to leave behind, unless it waits for a dead rank."""
        if error is None:
            self._writer.wait()
        elif not isinstance(error, KeyboardInterrupt):
            with suppress(Exception):
                self._writer.wait(60 if self._ranks.size > 1 else None)
        self._writer.abandon()

    def restore(self, extras: dict[str, Any]) -> None:
        for name, extra in extras.items():
            if not (hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")):
                raise InputError(f"{name}, given to run.restore, needs the methods state_dict and load_state_dict")
            tree.encode(extra.state_dict(), name, {})  # so that it fails now, and not at the first save
        self._objects["extras"].update(extras)
        if self._opened.finished:
            self._clock.step = self._ranks.on_main(self._folder.summary)["run_step"]  # type: ignore[index]
            return
        review_schedulers(self._learner.backend.optimizer, extras, {c["setting"] for c in self._opened.changes})
        checkpoint = checkpoint_to_resume(self._folder, self._config, self._ranks)
        self._learner.start(checkpoint)
        if checkpoint is None:
            return
        refuse_other_names(extras, checkpoint.state["extras"], str(checkpoint.folder))
        for kind, objects in self._objects.items():
            for name, holder in objects.items():
                holder.load_state_dict(checkpoint.decode(checkpoint.state[kind][name]))
        self._clock.step = self._saved_step = checkpoint.state["step"]
        self._clock.evaluation_owed = checkpoint.state["evaluation_owed"]
        if own := checkpoint.rank_state(self._ranks.rank):
            set_global_state(own["rng"], self._opened.accelerator.device)

    def end_step(self) -> None:
        if self._clock.steps_since_start == 1:  # the optimizer has its state, so what cannot be saved is refused now
            self._writer.reserve(self._learner.capture({})[0])
        self._writer.raise_if_failed()

    def save(self, wait: bool = False) -> None:
        step, best_step = self._clock.step, self._objects["parts"]["best"].step
        self._learner.ledger.settle()
        if step == self._config.steps:
            self._learner.ledger.refuse_if_nothing_was_learnt(step)
        if step != self._saved_step:
            snapshot = self._snapshot(step, self._clock.evaluation_owed)
            self._writer.start(snapshot, lambda: self._after_publishing(best_step))
            self._saved_step = step
        self._clock.saved()
        if wait or not self._config.background_save:
            self._writer.wait()

    def _snapshot(self, step: int, evaluation_owed: bool) -> Snapshot:
        tensors: dict[str, Tensor] = {}
        pieces, state = self._learner.capture(tensors)
        finite = {name for name in pieces if name.startswith("optimizer/")}
        finite |= {f"model/{name}" for name in self._learner.backend.shapes.keys() - self._learner.backend.frozen}
        for kind, objects in self._objects.items():
            state[kind] = {name: tree.encode(o.state_dict(), f"{kind}/{name}", tensors) for name, o in objects.items()}
        own: dict[str, Tensor] = {}
        rng = tree.encode(global_state(self._opened.accelerator.device), f"rng/{self._ranks.rank}", own)
        # The small tensors go with the JSON that names them: the main process's, and each one's generators.
        own |= tensors if self._ranks.is_main else {}
        pieces |= {name: Piece(tensor, tuple(tensor.shape), 0) for name, tensor in own.items()}
        header = {"format": FORMAT, "step": step, "evaluation_owed": evaluation_owed}
        return Snapshot(step, pieces, header | {"settings": settings(self._config)} | state, {"rng": rng}, finite)

    def _after_publishing(self, best_step: int | None) -> None:
        self._folder.saved_mark.touch()
        disk.flush(self._folder.path / METRICS)
        store.prune(self._folder.checkpoints, self._config.keep, best_step)
