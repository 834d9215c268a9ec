"""When checkpoints are taken, and which one a run resumes from.

A resume enters the loop at `run.continues`. So that is where a checkpoint is taken, whenever in the step before it was
asked for: all that the loop did in that step is in it, and none of the next.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, Self

from trainer.checkpoint import store
from trainer.checkpoint.manifest import folder_name, remove_checkpoint
from trainer.checkpoint.reader import Checkpoint
from trainer.checkpoint.uploads import Uploads
from trainer.checkpoint.writer import Writer
from trainer.config import Config
from trainer.errors import InputError, Stopped
from trainer.messages import warn
from trainer.parallel.ranks import Ranks
from trainer.process.signals import Interrupted
from trainer.report.metrics import METRICS
from trainer.run.clock import Clock
from trainer.run.folder import RunFolder
from trainer.run.opening import OpenRun
from trainer.run.state import RunState
from trainer.storage import disk
from trainer.storage.locations import Place
from trainer.training.best import Best
from trainer.training.loop_checks import LoopChecks


def checkpoint_to_resume(folder: RunFolder, config: Config, length_flag: str, ranks: Ranks) -> Checkpoint | None:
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
        raise InputError(f"the run is at step {step}, past the {config.steps} that {length_flag} gives. Raise it")
    return checkpoint


@contextmanager
def open_writer(opened: OpenRun) -> Iterator[Writer]:
    """Each of its threads gets a channel of its own."""
    with ExitStack() as stack:
        destination = store.Store(opened.folder.checkpoints)
        if mirror := opened.mirror:
            drafts = disk.scratch_for(opened.folder.path / str(opened.ranks.rank), "uploads")
            channel = stack.enter_context(Ranks())
            uploads = Uploads(mirror.stored.checkpoints, drafts, mirror.lease, mirror.send_logs, channel)
            destination = stack.enter_context(closing(uploads))
        yield Writer(destination, stack.enter_context(Ranks()))


class Saver:
    def __init__(
        self, opened: OpenRun, clock: Clock, state: RunState, best: Best, watch: LoopChecks, writer: Writer
    ) -> None:
        self._folder, self._config, self._ranks = opened.folder, opened.setup.config, opened.ranks
        self._clock, self._state, self._best, self._watch = clock, state, best, watch
        self._writer, self._mirror, self._length_flag = writer, opened.mirror, opened.length_flag
        self._saved_step = self._saves_before_pruning = 0
        self.is_asked = self._provisional = self._warned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        """A checkpoint on its way is the best thing to leave behind, unless it has stalled or waits for a dead rank."""
        left_on_purpose = error is None or isinstance(error, SystemExit | Stopped)
        if self.is_asked and left_on_purpose:
            self._writer.start(self._state.snapshot(), self._delivery())
        if error is None:
            self._writer.wait()
        elif not isinstance(error, KeyboardInterrupt | Interrupted):
            with suppress(Exception):
                self._writer.wait(60 if self._ranks.size > 1 else None)
                if left_on_purpose:
                    self._writer.store.wait()
        self._writer.abandon()

    def resume(self) -> Checkpoint | None:
        self._state.refuse_unsavable()
        if checkpoint := checkpoint_to_resume(self._folder, self._config, self._length_flag, self._ranks):
            self._state.load(checkpoint)
            self._saved_step = self._clock.step
        return checkpoint

    def end_step(self) -> None:
        config = self._config
        saves_on_the_way = any(0 < every < (config.steps or 0) for every in (config.save_every, config.eval_every))
        # The optimizers have their state after the first step.
        if self._clock.steps_since_start == 1 and config.background_save and saves_on_the_way:
            self._writer.reserve(self._state.snapshot())
        self._writer.raise_if_failed()
        self._folder.verify()

    def request(self) -> None:
        clock = self._clock
        self._watch.before_a_checkpoint(clock.step)
        clock.saved()
        self.is_asked |= clock.place == "in a step" or clock.step != self._saved_step
        if self.is_asked and clock.place == "top of a step" and not self._warned:
            self._warned = True
            warn("a resume repeats what the loop does between run.continues and run.save. Save after run.advance")
        if self.is_asked and clock.place != "in a step" and not self._config.background_save:
            self._write_provisionally()

    def _write_provisionally(self) -> None:
        """Without `background_save`, the files are there when `run.save` returns."""
        step = self._clock.step
        self._ranks.on_main(lambda: self._folder.mark_provisional(step))
        self._writer.write(self._state.snapshot(), store.PendingCheckpoint(folder_name(step)))
        self._provisional = True

    def between_steps(self, wait: bool = False) -> None:
        """Take the checkpoint that was asked for."""
        clock = self._clock
        self._folder.verify()
        nothing_follows = wait or clock.must_stop or clock.step == self._config.steps
        if self.is_asked and self._provisional and self._is_unchanged():
            self._ranks.on_main(self._delivery().confirm)
        elif self.is_asked and self._config.background_save and not nothing_follows:
            self._writer.start(self._state.snapshot(), self._delivery())
        elif self.is_asked:
            self._writer.write(self._state.snapshot(), self._delivery())
        if self.is_asked:
            self._saved_step, self.is_asked, self._provisional = clock.step, False, False
        if wait:
            self._writer.wait()

    def save_and_wait(self) -> None:
        self._watch.before_a_checkpoint(self._clock.step)
        self.is_asked |= self._clock.step != self._saved_step
        self.between_steps(wait=True)

    def _is_unchanged(self) -> bool:
        return self._ranks.everywhere(self._writer.holds(self._state.snapshot()))

    def _delivery(self) -> store.PendingCheckpoint:
        folder, mirror, step, best_step = self._folder, self._mirror, self._clock.step, self._best.step

        def confirm() -> None:
            folder.provisional_mark(step).unlink(missing_ok=True)
            disk.flush(folder.checkpoints)
            folder.saved_mark.touch()
            if mirror:
                mirror.stored.saved_mark.touch()
            with suppress(FileNotFoundError):  # the next start says that it was lost
                disk.flush(folder.path / METRICS)
            if self._saves_before_pruning:
                self._saves_before_pruning -= 1
            else:
                self._saves_before_pruning = store.prune(folder.checkpoints, self._config.keep, best_step)

        best = None if best_step is None else folder_name(best_step)
        return store.PendingCheckpoint(folder_name(step), confirm, best, self._config.keep)

    @contextmanager
    def final_state(self) -> Iterator[Place]:
        """A checkpoint to export from. What the loop did after its end goes into the model, and into no resume."""
        self.save_and_wait()
        last = self._folder.checkpoints / folder_name(self._clock.step)
        # An upload's size was checked, and a disk has had the whole of the last evaluation to spoil a file.
        if self._is_unchanged() and (self._mirror or not store.shared_damage(last, self._ranks)):
            yield last
            return
        scratch = disk.scratch_for(self._folder.checkpoints / "final")
        self._writer.write(self._state.snapshot(), store.PendingCheckpoint(scratch.name))
        yield scratch
        self._ranks.on_main(lambda: remove_checkpoint(scratch))
