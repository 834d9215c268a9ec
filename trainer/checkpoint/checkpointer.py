"""Saves named state by step, prunes, and resumes from the newest sound checkpoint. Every process makes every call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

from trainer.checkpoint.manifest import folder_name, remove_checkpoint
from trainer.checkpoint.named_state import NamedState
from trainer.checkpoint.reader import Checkpoint
from trainer.checkpoint.store import PendingCheckpoint, Store, newest_sound, prune, shared_damage
from trainer.checkpoint.writer import Writer
from trainer.errors import Stopped
from trainer.parallel.ranks import Ranks
from trainer.process.signals import Interrupted
from trainer.storage import disk
from trainer.storage.locations import Location

_SECONDS_AFTER_AN_ERROR = 60


class Checkpointer:
    def __init__(self, state: NamedState, store: Store, keep: int, on_saved: Callable[[], None] = lambda: None) -> None:
        """The main process calls `on_saved` once a checkpoint exists, perhaps in a background thread."""
        self._state, self._store, self._ranks, self._keep, self._on_saved = state, store, state.ranks, keep, on_saved
        self._channel = Ranks()  # for the writer's thread
        self._writer = Writer(store, self._channel)
        self._interim_steps: set[int] = set()
        self._saves_before_pruning = 0
        self.saved_step = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        """Wait for the background write: at most 60 s after an error on several ranks, and not after an interrupt."""
        if error is None:
            self.wait()
        elif not isinstance(error, KeyboardInterrupt | Interrupted):
            is_orderly = isinstance(error, SystemExit | Stopped)
            with suppress(Exception):
                self._writer.wait(_SECONDS_AFTER_AN_ERROR if self._ranks.size > 1 else None)
                if is_orderly:
                    self._store.wait()
        self._writer.abandon()
        self._channel.__exit__(kind, error, trace)

    def newest(self) -> Checkpoint | None:
        """Damaged ones that are newer are set aside."""
        self._state.refuse_unsavable()
        path = newest_sound(self._store.root, self._ranks)
        return None if path is None else Checkpoint(path)

    def load(self, checkpoint: Checkpoint) -> None:
        self._state.load(checkpoint)
        self.saved_step = checkpoint.state["step"]
        if checkpoint.state["is_interim"]:
            self._interim_steps.add(self.saved_step)

    def save(
        self,
        step: int,
        notes: Mapping[str, Any],
        *,
        in_background: bool = True,
        best: int | None = None,
        is_interim: bool = False,
    ) -> None:
        """The checkpoint of the step `best` is never pruned.

        An interim one does not count towards `keep`. It goes as soon as there is a newer one, unless it is the best.
        """
        snapshot = self._state.snapshot(step, {**notes, "is_interim": is_interim})
        if is_interim:
            self._interim_steps.add(step)
        best_name = None if best is None else folder_name(best)
        confirm = partial(self._confirm, step, best)
        pending = PendingCheckpoint(folder_name(step), confirm, best_name, self._keep, is_interim)
        (self._writer.start if in_background else self._writer.write)(snapshot, pending)
        self.saved_step = step

    def keep_the_last_one(self) -> None:
        """As an ordinary one, if it was interim."""
        self._interim_steps.discard(self.saved_step)

    def _confirm(self, step: int, best: int | None) -> None:
        self._on_saved()
        for older in sorted(self._interim_steps):
            if older < step:
                self._interim_steps.discard(older)
                if older != best and (folder := self._store.root / folder_name(older)).exists():
                    remove_checkpoint(folder)
        if self._saves_before_pruning:
            self._saves_before_pruning -= 1
        else:
            interim = step if step in self._interim_steps else None
            self._saves_before_pruning = prune(self._store.root, self._keep, best, interim)

    def reserve_memory(self) -> None:
        """For background saves, once the optimizers have their state."""
        self._writer.reserve(self._state.snapshot(0, {}))

    def raise_if_failed(self) -> None:
        self._writer.raise_if_failed()

    def wait(self) -> None:
        self._writer.wait()

    @contextmanager
    def present_state(self, trusts_the_files: bool) -> Iterator[Location]:
        """A checkpoint of the state as it is now: the last one if that holds it, or else one for this block alone."""
        step, root = self.saved_step, self._store.root
        snapshot, last = self._state.snapshot(step, {}), root / folder_name(step)
        is_unchanged = self._ranks.everywhere(self._writer.holds(snapshot))
        if is_unchanged and (trusts_the_files or not shared_damage(last, self._ranks)):
            yield last
            return
        scratch = disk.scratch_for(root / "final")
        self._writer.write(snapshot, PendingCheckpoint(scratch.name))
        yield scratch
        self._ranks.on_main(lambda: remove_checkpoint(scratch))
