"""The script's one handle: it resumes the prepared objects, hands out epochs and batches, and saves between steps."""

import atexit
import copy
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

from trainer.checkpoint.checkpointer import Checkpointer
from trainer.checkpoint.reader import Checkpoint
from trainer.checkpoint.store import Store
from trainer.config import KEPT_CHECKPOINTS, Config
from trainer.errors import InputError, Stopped
from trainer.messages import say
from trainer.own_loop.loader import ResumableLoader
from trainer.own_loop.prepared import named_state
from trainer.own_loop.record import begin_record, settings_of
from trainer.own_loop.steps import StepCounter, other_loaders_seeded_apart, refuse_unsaved_schedulers
from trainer.parallel.ranks import Ranks
from trainer.process.host import restoring
from trainer.process.stopping import StopRequests
from trainer.run.folder import RunFolder
from trainer.run.opening import require_shared
from trainer.speed.determinism import chosen_kernels


class Checkpoints:
    """Exact checkpoints for a loop that uses nothing else of ours. Every process makes every call.

    It takes what `accelerator.prepare` returned, and loads the newest checkpoint in `folder` into it. `others` are
    schedulers, further models and optimizers, generators, dicts, lists, and anything with a state_dict.
    """

    batch: int
    """The batches of this epoch that are done, as for `enumerate(saved.batches(), saved.batch)`."""

    def __init__(
        self,
        accelerator: Accelerator,
        folder: str | os.PathLike[str],
        *,
        model: nn.Module,
        optimizer: Optimizer,
        loader: Any,
        every: int = 500,
        keep: int = KEPT_CHECKPOINTS,
        deterministic: bool = True,
        **others: Any,
    ) -> None:
        for name, value in (("every", every), ("keep", keep)):
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")
        if "://" in str(folder):
            raise InputError(f"{folder} is a URL, and Checkpoints writes to a disk. Give a folder")
        self._accelerator, self._every, self._is_deterministic = accelerator, every, deterministic
        self._given_loader, self._given = loader, [optimizer, *others.values()]
        self._ranks = ranks = Ranks()
        self._loader = ResumableLoader(loader, ranks.rank, ranks.size)
        self._state = named_state(accelerator, ranks, model, optimizer, others)
        self._state.per_rank = {**self._state.per_rank, "loader": self._loader}
        self._steps, self._folder = StepCounter(self._state), RunFolder(Path(folder).absolute(), of_own_loop=True)
        self._epoch = self.batch = self._saved_step = 0
        self._resumed: Checkpoint | None = None
        self._open: ExitStack | None = None
        self._has_epochs = self._has_had_batches = False
        with ExitStack() as stack:
            stack.enter_context(ranks)
            stack.callback(self._folder.release)
            ranks.on_main(self._folder.claim)
            require_shared(self._folder, ranks)
            store = Store(self._folder.checkpoints)
            self._checkpointer = stack.enter_context(
                Checkpointer(self._state, store, keep, self._folder.saved_mark.touch)
            )
            self._resume()
            self._held = stack.pop_all()

    @property
    def step(self) -> int:
        """The optimizer's steps so far, those before a resume included."""
        return self._steps.step

    def _resume(self) -> None:
        folder, ranks, settings = self._folder, self._ranks, settings_of(self._accelerator, self._state, self._loader)
        if (checkpoint := self._checkpointer.newest()) is None and ranks.on_main(folder.has_progress):
            raise InputError(
                f"the run in {folder.path} had checkpoints, and none is left. Put one back, or give another"
            )
        ranks.on_main(lambda: begin_record(folder, self._accelerator, settings))
        ranks.on_main(lambda: folder.stopped_mark.unlink(missing_ok=True))
        if checkpoint is None:
            return
        self._checkpointer.load(checkpoint)
        self._resumed, self._place = checkpoint, checkpoint.state["loop"]
        self._groups = [copy.deepcopy(optimizer.settings()) for optimizer in self._state.optimizers]
        self._steps.step = self._saved_step = checkpoint.state["step"]
        self._epoch, self.batch = self._place["epoch"], self._place["batch"]
        say(f"resumed from step {self.step}, after {self._epoch} epoch(s) and {self.batch} batch(es)")
        if checkpoint.processes == ranks.size:
            self._loader.resume()
        else:
            self._follow_other_processes(checkpoint)

    def _follow_other_processes(self, checkpoint: Checkpoint) -> None:
        before, now = checkpoint.processes, self._ranks.size
        splits = self._accelerator.split_batches
        self.batch = self.batch if splits else self.batch * before // now
        self._loader.load_state_dict(checkpoint.rank_state(0)["loader"])  # type: ignore[index]
        self._loader.resume()
        if self._loader.is_dispatched:
            order = "the data goes on from the same place"
        else:
            self._loader.keep_only_the_count(self.batch)
            order = "a shuffled epoch may go on in another order, repeating some examples and leaving out others"
        size = "" if splits else f"A step has {now / before:.3g} times the examples, and "
        say(
            f"the checkpoint is of {before} process(es) and this launch has {now}, so the run is not the same from "
            f"here on. {size or 'Random draws differ, and '}{order}"
        )

    def epochs(self, count: int | None = None) -> Iterator[int]:
        """The numbers of the epochs that are left, from 0. Without a count they go on until the loop breaks."""
        with self._running():
            self._has_epochs = True
            while count is None or self._epoch < count:
                self._has_had_batches = False
                yield self._epoch
                self._end_the_epoch(is_last=self._epoch + 1 == count)
            self._finish()

    def batches(self) -> Iterator[Any]:
        """The loader's batches that are left of this epoch. On SIGTERM it saves and exits with 75."""
        if self._has_had_batches:
            raise InputError(
                "a resume could not tell two passes over saved.batches() apart. Make one in each turn of "
                "`for epoch in saved.epochs(N):`"
            )
        self._has_had_batches = True
        if self._has_epochs:
            yield from self._batches()
            return
        with self._running():
            if not self._epoch:
                yield from self._batches()
                self._end_the_epoch(is_last=True)
            self._finish()

    def _batches(self) -> Iterator[Any]:
        self._enter_the_loop()  # again, since the epoch's first lines have run a second time
        restore = self._state.restore_switches_and_generators if self._resumed else lambda: None
        self._resumed = None
        for batch, is_last in self._loader.batches(restore):
            self._steps.has_stepped = False
            yield batch
            self.batch += 1
            # After the last batch the epoch's last lines come first: on a resume they would have seen no batch.
            if self._steps.has_stepped:
                self._save_if_due(may_save=not is_last)

    @contextmanager
    def _running(self) -> Iterator[None]:
        if self._open is not None:
            raise InputError("this loop has run already. Make a new Checkpoints, with another folder, for the next one")
        ranks, config = self._ranks, Config(deterministic=None if self._is_deterministic else False)
        with ExitStack() as self._open:
            enter = self._open.enter_context
            enter(restoring())
            self._requests = StopRequests(self._folder.stop_file, None, ranks.is_main, ranks.size == 1)
            self._open.callback(self._requests.pass_on_if_unanswered)
            enter(self._requests).training = True
            enter(self._held)
            enter(closing(self._loader))
            enter(chosen_kernels(config, self._accelerator.device, False))
            enter(self._steps.counting())
            enter(other_loaders_seeded_apart(self._given_loader))
            atexit.register(self._open.close)  # the script may hold on to an iterator that it has left
            self._open.callback(atexit.unregister, self._open.close)
            refuse_unsaved_schedulers(self._state, [thing for thing in self._given if isinstance(thing, Optimizer)])
            self._enter_the_loop()
            if self._resumed and not self._place["batch"]:
                self._resumed = None
            self._saved_at = time.monotonic()
            yield

    def _enter_the_loop(self) -> None:
        """The lines since the loading run at every start, and may step a scheduler, change a rate or draw."""
        if self._resumed is None:
            return
        self._state.load_extras(self._resumed)
        for optimizer, groups in zip(self._state.optimizers, self._groups, strict=True):
            for group, settings in zip(optimizer.plain.param_groups, groups, strict=False):
                group.update(copy.deepcopy(settings))
        self._loader.restore_before_the_epoch()
        self._state.restore_switches_and_generators()
        self._accelerator.step = self._place["micro_batches"]

    def _end_the_epoch(self, is_last: bool) -> None:
        self._loader.end_the_epoch()
        self._epoch, self.batch, self._resumed = self._epoch + 1, 0, None
        # Gradients that wait for the next epoch's batches may differ between the processes.
        self._save_if_due(may_save=self._steps.has_stepped or is_last, must_save=is_last)

    def _save_if_due(self, may_save: bool, must_save: bool = False) -> None:
        is_overdue = time.monotonic() - self._saved_at >= Config.save_minutes * 60
        stops, overdue, waits = self._ranks.sum(self._requests.reason() is not None, is_overdue, not may_save)
        self._checkpointer.raise_if_failed()
        if waits or not (must_save or stops or overdue or self.step // self._every > self._saved_step // self._every):
            return
        self._folder.verify()
        place = {"epoch": self._epoch, "batch": self.batch, "micro_batches": self._accelerator.step}
        self._checkpointer.save(self.step, {"loop": place}, in_background=not (stops or must_save))
        self._saved_step, self._saved_at = self.step, time.monotonic()
        if stops:
            self._stop()

    def _stop(self) -> None:
        reason = next(filter(None, self._ranks.gather(self._requests.reason())))
        self._ranks.on_main(lambda: self._folder.mark_stopped(for_good=False))
        self._requests.is_answered = True
        say(f"stopped at step {self.step} by {reason}, with a checkpoint. Give the same command to go on")
        raise SystemExit(Stopped.exit_code)

    def _finish(self) -> None:
        self._ranks.on_main(lambda: self._folder.update_record(is_finished=True))
