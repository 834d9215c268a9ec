"""Looks at a user's own task: the trial at its first start, and the witness at each checkpoint and resume."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from trainer.checkpoint.manifest import folder_name, list_checkpoints
from trainer.checkpoint.named_state import NamedState
from trainer.checkpoint.reader import Checkpoint
from trainer.checkpoint.store import shared_damage
from trainer.data.fingerprint import digest
from trainer.data.indexed import Rows
from trainer.devices.device import device_name
from trainer.devices.precision import rounding_of
from trainer.errors import InputError
from trainer.messages import warn
from trainer.rules import current_rules
from trainer.run.changes import shown
from trainer.run.opening import OpenRun
from trainer.speed.determinism import is_deterministic
from trainer.training.first_weights import FirstWeights
from trainer.training.learners import Learners
from trainer.training.passes import Passes
from trainer.training.reduction import judge_the_loss
from trainer.training.traces import Traces
from trainer.training.trial import Trial
from trainer.training.witness import Edit, Witness

_TRANSFORMED = 8


class _OfAnotherLoop(Exception):
    """The checkpoint holds other objects than this loop names. Whether the model fits is seen when that is loaded."""


class Examination:
    def __init__(self, opened: OpenRun, learners: Learners) -> None:
        self._opened, self._learners, self._decisions = opened, learners, current_rules().decisions
        setup, device, models = opened.setup, opened.accelerator.device, learners.models
        self._traces = Traces(setup.task, [own.model for own in models.strategies], device, models.first.sharded)
        self._passes = Passes(setup, self._traces, learners.looking, opened.ranks, device)
        self.trial = Trial(setup, learners, self._traces, opened.ranks)
        self._rounding = rounding_of(self._traces.modules, setup.config, device)
        self._is_needed = not setup.hints.is_tested
        self._objection: str | None = None
        self.changes: list[dict[str, Any]] = []
        """For the run's record."""

    def try_the_task(self) -> None:
        if not self._is_needed:
            return
        finding = judge_the_loss(self._passes, max(1e-3, 4 * self._rounding))
        if finding.fault:
            current_rules().refuse(finding.fault)
        self._decisions.pop("coupling", None)
        if (found := finding.first_pass) and finding.coupling:
            self._decisions["coupling"] = {"cause": finding.coupling, "spans_processes": found["communicates"]}
        if found and found["is_reentrant"]:
            self._refuse_starved_weights()
        self._warn_of_random_transforms()

    def _refuse_starved_weights(self) -> None:
        is_starved = False
        with suppress(Exception):
            is_starved = self.trial.starves_a_weight(*self.trial.batches(1, 1)[0])
        if self._opened.ranks.on_main(lambda: is_starved):
            current_rules().refuse(
                "trainable weights lie in a reentrant checkpoint whose input needs no gradient, so they would never "
                "learn. Give that checkpoint use_reentrant=False, or use --activation-checkpointing in its place"
            )

    def _warn_of_random_transforms(self) -> None:
        """A transform may also resize or normalise, so no part of it can be left out for the user."""
        setup = self._opened.setup

        def differ(of_validation: bool, **otherwise: int) -> bool:
            drawn = [self._passes.examples(_TRANSFORMED, of_validation, **options) for options in ({}, otherwise)]
            return len({digest(loaded[0]) for loaded in drawn if loaded}) > 1

        if setup.task.transform and isinstance(setup.train, Rows) and differ(False, times=2):
            warn(
                "the task's transform gives another example each time, even with torch, NumPy and `random` seeded, so "
                "this run cannot be repeated or resumed exactly. Draw from those global generators, or seed the "
                "transform's own from them in each call"
            )
        if setup.task.transform and setup.val and not setup.task.val_transform and differ(True, seed=1):
            warn(
                "the task's transform is random, and validation goes through it too, so its figures are those of "
                "augmented examples. Give the task a val_transform without the randomness"
            )

    def check_the_split(self) -> None:
        """Once the micro-batch is settled. A loop that does not train with the task's loss hears no objection."""
        if (coupling := self._decisions.get("coupling")) is None:
            return
        opened, config = self._opened, self._opened.setup.config
        processes = opened.ranks.size if coupling["spans_processes"] else 1
        size = (config.micro_batch_size or 1) * processes
        before = coupling.get("examples", size)
        cause = f"the loss couples the examples of a batch: {coupling['cause']}"
        if size < config.batch_size and not opened.names_the_micro_batch and "examples" not in coupling:
            self._objection = (
                f"{cause}. So this launch, which splits {config.batch_size} examples into parts of {size}, would "
                f"change the run. To train on such parts, give --micro-batch-size {config.micro_batch_size} on every "
                'launch. For the whole batch, see "A loss that couples examples" in docs/editing-the-loop.md'
            )
        elif size != before and not config.allow_change:
            self._objection = (
                f"{cause}. The run began with {before} in a micro-batch, and this launch has {size}. Give "
                f"--micro-batch-size {before // processes}, or --allow-change to go on with {size}"
            )
        else:
            self.changes += [{"setting": "--micro-batch-size", "from": before, "to": size}] * (size != before)
            coupling["examples"] = size

    def object_to_the_split(self) -> None:
        if self._objection:
            current_rules().refuse(self._objection)

    @contextmanager
    def resuming(self, checkpoint: Checkpoint | None) -> Iterator[None]:
        """Around the loading of the checkpoint, if there is one."""
        if not self._is_needed:
            yield
            return
        opened, stored = self._opened, checkpoint.state["witness"] if checkpoint else None
        self._witness = Witness(self._passes, self._launch(), opened.data["val"])
        self._witness.load_examples(stored)
        self._first_weights = FirstWeights(self._learners.first.strategy, opened.setup.is_seeded)
        # --init-from has set them at the first start, and is not read again.
        built = stored["first_weights"] if stored and not opened.record["settings"].get("init_from") else {}
        rounding = max(self._rounding, stored["launch"]["rounding"]) if stored else 0
        with self._first_weights.compared(built, rounding) as edits:
            yield
        if stored and (edits := edits or self._witness.edits_since(stored)):
            self._accept_or_refuse(edits)

    def check_the_finished_run(self, state: NamedState) -> None:
        """By its last checkpoint, if that is still there."""
        root, ranks = self._opened.folder.checkpoints, self._opened.ranks
        steps = ranks.on_main(lambda: list(list_checkpoints(root))) if self._is_needed else []
        if not steps or shared_damage(last := root / folder_name(steps[-1]), ranks):
            return
        if (checkpoint := Checkpoint(last)).state["witness"]:
            with suppress(_OfAnotherLoop), self.resuming(checkpoint):
                try:
                    state.load(checkpoint)
                except InputError as error:
                    raise _OfAnotherLoop from error

    def _launch(self) -> dict[str, Any]:
        opened, config, device = self._opened, self._opened.setup.config, self._opened.accelerator.device
        draws = f"{device_name(device)}, {config.precision}"
        kernels = [
            draws,
            self._learners.models.strategy_name,
            torch.__version__,
            torch.get_num_threads(),
            platform.node(),
        ]
        repeats = is_deterministic(config) and not torch.backends.cudnn.benchmark
        launch = {"rounding": self._rounding, "draws": draws, "processes": opened.ranks.size}
        return opened.ranks.on_main(lambda: launch | {"kernels": digest(kernels) if repeats else None})

    def _accept_or_refuse(self, edits: list[Edit]) -> None:
        opened = self._opened
        changes = [
            {"setting": name, "from": _rounded(before), "to": _rounded(now), "is_an_edit": True}
            for name, before, now in edits
        ]
        if opened.finished or not opened.setup.config.allow_change:
            raised = "--patience" if opened.setup.config.patience else opened.length_flag
            go_on = f"add --allow-change{f' and raise {raised}' * opened.finished}"
            told = "; ".join(f"{c['setting']} gave {shown(c['from'])} and now gives {shown(c['to'])}" for c in changes)
            raise InputError(
                f"{opened.setup.config.out} holds a run of other code: with the same weights and examples, {told}. "
                "Nothing was changed. To begin again, add --fresh. To go on from its weights with the new code, "
                f"{go_on}"
            )
        self.changes += changes
        self.try_the_task()

    def witness(self) -> dict[str, Any] | None:
        if not self._is_needed:
            return None
        return self._witness.take("coupling" in self._decisions) | {"first_weights": self._first_weights.figures}


def _rounded(number: float | None) -> float | None:
    return None if number is None else float(f"{number:.7g}")
