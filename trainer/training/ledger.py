"""The account of the steps: sums since the last log point, and the steps that were skipped."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from trainer.errors import TrainerError
from trainer.messages import listing, warn


@dataclass
class Entry:
    """One step's figures, still on the device: [sums..., gradient norm, 0 unless a buffer is bad]."""

    names: list[str]
    figures: Tensor
    loss_scale: Tensor | float
    step: int = 0
    count: int = 0


@dataclass
class _Account:
    sums: dict[str, float] = field(default_factory=dict)
    count: int = 0
    grad_norms: float = 0.0
    good_steps: int = 0
    totals: dict[str, int] = field(default_factory=dict)
    bad_streak: list[int] = field(default_factory=list)


class Ledger:
    """It is saved with the run, so a mean that spans a resume is the mean of the uninterrupted run."""

    def __init__(self, max_bad_steps: int) -> None:
        self._max_bad_steps = max_bad_steps
        self._pending: list[Entry] = []
        self._account = _Account()
        self._loss_scale = 0.0

    def add(self, entry: Entry) -> None:
        self._pending.append(entry)
        if entry.figures.is_cpu:
            self.settle()

    def settle(self) -> None:
        """Read the pending steps. On a GPU this waits for them, so it is done only to log, evaluate or save."""
        pending, self._pending = self._pending, []
        account = self._account
        for entry in pending:
            *values, grad_norm, buffers = entry.figures.tolist()
            sums = dict(zip(entry.names, values, strict=True))
            self._loss_scale = float(entry.loss_scale)
            sound_forward = math.isfinite(sums["loss"] + buffers)
            if sound_forward and math.isfinite(grad_norm):
                account.grad_norms, account.good_steps = account.grad_norms + grad_norm, account.good_steps + 1
                account.bad_streak = []
            elif sound_forward and self._loss_scale > 1:  # fp16 is still finding its scale
                self._tally("overflow_steps")
            else:
                self._skip(entry.step, "gradient" if sound_forward else "loss" if buffers == 0 else "loss or a buffer")
                continue
            if entry.count == 0 and self._tally("empty_steps") == 1:
                warn(f"the batch of step {entry.step} has no targets; train/empty_steps counts such steps")
            account.count += entry.count
            for name, value in sums.items():
                account.sums[name] = account.sums.get(name, 0.0) + value

    def _tally(self, name: str) -> int:
        self._account.totals[name] = self._account.totals.get(name, 0) + 1
        return self._account.totals[name]

    def _skip(self, step: int, what: str) -> None:
        streak = self._account.bad_streak
        streak.append(step)
        if (skipped := self._tally("skipped_steps")) <= 10:
            warn(f"step {step} was skipped: its {what} is not finite" + "; further ones are counted" * (skipped == 10))
        if len(streak) >= self._max_bad_steps:
            raise self._failure()

    def refuse_if_nothing_was_learnt(self, step: int) -> None:
        if len(self._account.bad_streak) == step:
            raise self._failure()

    def _failure(self) -> TrainerError:
        streak = self._account.bad_streak
        return TrainerError(
            f"the loss or gradient was not finite in steps {listing(list(map(str, streak)))}. None of them reached "
            f"the weights or a checkpoint. --replay {streak[0]} shows that step's examples; if they are sound, "
            "resume with a lower --lr and --allow-change"
        )

    def take(self) -> dict[str, float]:
        """Means since the last call, and totals since the run began."""
        account = self._account
        figures: dict[str, float] = {
            name: total / account.count for name, total in account.sums.items() if account.count
        }
        if account.good_steps:
            figures["grad_norm"] = account.grad_norms / account.good_steps
        if self._loss_scale:
            figures["loss_scale"] = self._loss_scale
        self._account = _Account(totals=account.totals, bad_streak=account.bad_streak)
        return {f"train/{name}": value for name, value in (figures | account.totals).items()}

    def totals(self) -> Counter[str]:
        return Counter(self._account.totals)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._account)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._account = _Account(**state)
