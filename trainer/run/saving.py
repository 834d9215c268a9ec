"""All of a run's state, into checkpoints and back."""

import time
from typing import Any

from torch import Tensor

from trainer.backends.ranks import Ranks
from trainer.backends.replicated import Backend, Piece
from trainer.checkpoint import disk, store, tree
from trainer.checkpoint.manifest import FORMAT
from trainer.checkpoint.reader import Checkpoint
from trainer.checkpoint.state import TrainingState, refuse_other_names
from trainer.checkpoint.writer import Snapshot, Writer
from trainer.config import Config, settings
from trainer.errors import InputError
from trainer.report.metrics import METRICS
from trainer.run.average import WeightAverage
from trainer.run.folder import RunFolder
from trainer.seeding import global_state, set_global_state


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
    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        backend: Backend,
        ranks: Ranks,
        save_frozen: bool,
        parts: dict[str, Any],
        extras: dict[str, Any],
    ) -> None:
        """`parts` are the run's own objects with a state_dict, and `extras` the user's."""
        self._folder, self._config, self._backend, self._ranks = folder, config, backend, ranks
        self._objects = {"parts": parts, "extras": extras}
        for name, extra in extras.items():
            if not (hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")):
                raise InputError(f"{name}, given to run.restore, needs the methods state_dict and load_state_dict")
            tree.encode(extra.state_dict(), name, {})  # so that it fails now, and not at the first save
        self.state = TrainingState(backend, save_frozen)
        self.average: WeightAverage | None = None
        self.writer = Writer(folder.checkpoints)
        self.saved_step = 0
        self._saved_at = time.monotonic()

    def restore(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint is not None:
            self.state.load(checkpoint)
            refuse_other_names(self._objects["extras"], checkpoint.state["extras"], str(checkpoint.folder))
            for kind, objects in self._objects.items():
                for name, holder in objects.items():
                    holder.load_state_dict(checkpoint.decode(checkpoint.state[kind][name]))
            self.saved_step = checkpoint.state["step"]
        if self._config.ema:
            self.average = WeightAverage(self._backend, self.state, self._config.ema)
        if checkpoint is not None:
            if self.average:
                self.average.load(checkpoint)
            if own := checkpoint.rank_state(self._ranks.rank):
                set_global_state(own["rng"], self._backend.accelerator.device)

    def get_ready(self) -> None:
        """Once the optimizer has its state. What cannot be saved is refused now, and not at the first save."""
        self.writer.reserve(self.state.capture({})[0])

    def is_overdue(self) -> bool:
        return 0 < self._config.save_minutes * 60 <= time.monotonic() - self._saved_at

    def save(self, step: int, best_step: int | None, evaluation_owed: bool) -> None:
        if step != self.saved_step:
            self.writer.start(self._snapshot(step, evaluation_owed), lambda: self._after_publishing(best_step))
            self.saved_step, self._saved_at = step, time.monotonic()
        if not self._config.background_save:
            self.writer.wait()

    def _snapshot(self, step: int, evaluation_owed: bool) -> Snapshot:
        tensors: dict[str, Tensor] = {}
        pieces, state = self.state.capture(tensors)
        finite = {name for name in pieces if name.startswith("optimizer/")}
        finite |= {f"model/{name}" for name in self._backend.shapes.keys() - self._backend.frozen}
        for kind, objects in self._objects.items():
            state[kind] = {name: tree.encode(o.state_dict(), f"{kind}/{name}", tensors) for name, o in objects.items()}
        pieces |= self.average.pieces() if self.average else {}
        own: dict[str, Tensor] = {}
        rng = tree.encode(global_state(self._backend.accelerator.device), f"rng/{self._ranks.rank}", own)
        # The small tensors go with the JSON that names them: the main process's, and each one's generators.
        own |= tensors if self._ranks.is_main else {}
        pieces |= {name: Piece(tensor, tuple(tensor.shape), 0) for name, tensor in own.items()}
        header = {"format": FORMAT, "step": step, "evaluation_owed": evaluation_owed}
        return Snapshot(step, pieces, header | {"settings": settings(self._config)} | state, {"rng": rng}, finite)

    def _after_publishing(self, best_step: int | None) -> None:
        self._folder.saved_mark.touch()
        disk.flush(self._folder.path / METRICS)
        store.prune(self._folder.checkpoints, self._config.keep, best_step)
