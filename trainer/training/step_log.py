"""Sums since the last log point, and the steps that were skipped."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from trainer.errors import TrainerError, listing
from trainer.messages import warn
from trainer.parallel.ranks import Ranks
from trainer.training.sums import Sums, Totals

_MOST_PENDING = 1000
_TOKENS = "tokens"


@dataclass
class Verdict:
    """One call of the guard, still on the device."""

    sums: Sums
    """This process's own, since the call before."""
    figures: Tensor | None = None
    """The loss, the gradient's norm and the buffers' flaw, of all processes together."""
    optimizer: str = ""
    count: int | None = None
    """Of the batches drawn since the call before, if any were."""


@dataclass
class Entry:
    step: int
    count: int
    verdicts: list[Verdict]
    loss_scale: Tensor | float
    known_to_be_bad: bool

    def names(self) -> list[str]:
        return [name for verdict in self.verdicts for name in verdict.sums.values]


@dataclass
class _State:
    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    totals: dict[str, int] = field(default_factory=dict)
    bad_streak: list[int] = field(default_factory=list)


class StepLog:
    """It is saved with the run, so a mean that spans a resume is the mean of the uninterrupted run."""

    def __init__(self, max_bad_steps: int, ranks: Ranks, counts_tokens: bool = False) -> None:
        self._max_bad_steps, self._ranks = max_bad_steps, ranks
        self._pending: list[Entry] = []
        self._state = _State(totals={_TOKENS: 0} if counts_tokens else {})
        self._loss_scale = 0.0

    def add(self, entry: Entry) -> None:
        self._pending.append(entry)
        if entry.known_to_be_bad or len(self._pending) == _MOST_PENDING:
            self.flush_pending_steps()

    def flush_pending_steps(self) -> None:
        """Read the pending steps. On a GPU this waits for them, so it is done only to log, evaluate or save."""
        pending, self._pending = self._pending, []
        if not pending:
            return
        own = [[verdict.sums.read() for verdict in entry.verdicts] for entry in pending]
        for entry, *of_each_process in zip(pending, *self._ranks.gather(own), strict=True):
            self._record(entry, [Totals.of_processes(parts) for parts in zip(*of_each_process, strict=True)])

    def _record(self, entry: Entry, totals: list[Totals]) -> None:
        self._loss_scale, state = float(entry.loss_scale), self._state
        # Where each guard has batches of its own, as a critic that trains more often does, so has its divisor.
        has_turns = sum(verdict.count is not None for verdict in entry.verdicts) > 1
        kept: list[Totals] = []
        flaws: dict[str, str] = {}
        overflowed, count = False, entry.count
        for verdict, sums in zip(entry.verdicts, totals, strict=True):
            if verdict.figures is not None:
                loss, norm, buffers = verdict.figures.tolist()
                sound_forward = math.isfinite(loss + buffers)
                if sound_forward and math.isfinite(norm):
                    name = f"{verdict.optimizer}/grad_norm" if verdict.optimizer else "grad_norm"
                    kept.append(Totals({name: norm}, {name: 1}))
                elif sound_forward and self._loss_scale > 1:  # fp16 is still finding its scale
                    overflowed = True
                else:
                    what = "gradient" if sound_forward else "loss" if buffers == 0 else "loss or a buffer"
                    flaws[verdict.optimizer] = what
                    continue
            count = count if verdict.count is None else verdict.count
            kept.append(sums.counted(count) if has_turns else sums)
        if flaws:
            partly = sum(verdict.figures is not None for verdict in entry.verdicts) > len(flaws)
            by = f" by {listing([name or 'the first optimizer' for name in flaws])}" if partly else ""
            self._skip(entry.step, by, next(iter(flaws.values())))
        elif overflowed:
            self._count("overflow_steps")
        else:
            state.bad_streak = []
        if _TOKENS in state.totals:  # a stored run may not have counted them
            state.totals[_TOKENS] += entry.count
        if entry.count == 0 and self._count("empty_steps") == 1:
            warn(f"the batch of step {entry.step} has no targets; train/empty_steps counts such steps")
        summed = Totals.of([vars(state), vars(Totals.of(map(vars, kept)).counted(entry.count))])
        state.sums, state.counts = summed.sums, summed.counts

    def _count(self, name: str) -> int:
        self._state.totals[name] = self._state.totals.get(name, 0) + 1
        return self._state.totals[name]

    def _skip(self, step: int, by: str, what: str) -> None:
        streak = self._state.bad_streak
        streak.append(step)
        if (skipped := self._count("skipped_steps")) <= 10:
            further = "; further ones are counted" if skipped == 10 else ""
            warn(f"step {step} was skipped{by}: its {what} is not finite{further}")
        if len(streak) >= self._max_bad_steps:
            raise self._failure()

    def refuse_if_nothing_was_learnt(self, step: int) -> None:
        if len(self._state.bad_streak) == step:
            raise self._failure()

    def _failure(self) -> TrainerError:
        streak = self._state.bad_streak
        # Skipped steps change no weight, so a checkpoint from just before them would fail again at any rate.
        remedy = (
            f"the run needs a lower --lr. If the newest checkpoint is older than step {streak[0] - 1}, resume with "
            "--allow-change. Otherwise give another --out, to start anew or with --init-from an older checkpoint"
            if streak[0] > 1
            else "mend the model or the loss, since no step has changed the first weights. Then give another --out"
        )
        return TrainerError(
            f"the loss or gradient was not finite in steps {listing(list(map(str, streak)))}. No such update reached "
            f"the weights or a checkpoint. --replay {streak[0]} shows that step's examples; if they are sound, {remedy}"
        )

    def take(self) -> dict[str, float]:
        """Means since the last call, and totals since the run began."""
        state = self._state
        means = Totals(state.sums, state.counts).means()
        names = sorted(means, key=lambda name: (name != "loss", name.endswith("grad_norm"), name))
        figures = {name: means[name] for name in names}
        if self._loss_scale:
            figures["loss_scale"] = self._loss_scale
        self._state = _State(totals=state.totals, bad_streak=state.bad_streak)
        return {f"train/{name}": value for name, value in (figures | state.totals).items()}

    def totals(self) -> Counter[str]:
        return Counter(self._state.totals)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = _State(**state)
