"""A task that brings a scheduler with its optimizer. `learning_rate` then gives the scheduler's, to any loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainer.errors import InputError

Rates = Callable[[int], float]
_other_rates: ContextVar[Rates | None] = ContextVar("other rates", default=None)


def other_rates() -> Rates | None:
    return _other_rates.get()


@contextmanager
def following_rates(rates: Rates) -> Iterator[None]:
    """In place of the config's schedule."""
    token = _other_rates.set(rates)
    try:
        yield
    finally:
        _other_rates.reset(token)


def split_off_scheduler(returned: Any) -> tuple[Optimizer, Any]:
    optimizer, scheduler = returned if isinstance(returned, tuple | list) and len(returned) == 2 else (returned, None)
    if not isinstance(optimizer, Optimizer) or not isinstance(scheduler, LRScheduler | None):
        raise InputError(
            f"the task's optimizer returned a {type(returned).__name__} of another kind. Return an optimizer, or the "
            "pair (optimizer, scheduler)"
        )
    if isinstance(scheduler, ReduceLROnPlateau):
        raise InputError(
            "ReduceLROnPlateau needs a metric, and the task's scheduler is stepped after each step without one. Step "
            "it in your own copy of the loop, as docs/editing-the-loop.md shows"
        )
    return optimizer, scheduler


class OwnSchedule:
    """The loop sets each group's rate to `rate` times its `lr_scale`. Both follow what the scheduler has set."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler, self._rate = scheduler, 0.0

    def rate(self, _step: int) -> float:
        return self._rate

    def step(self) -> None:
        self.scheduler.step()
        self.read_the_groups()

    def read_the_groups(self) -> None:
        groups = self.scheduler.optimizer.param_groups
        self._rate = next((float(group["lr"]) for group in groups if group["lr"]), 0.0)
        for group in groups if self._rate else ():
            group["lr_scale"] = float(group["lr"]) / self._rate


def hand_over(optimizer: Optimizer, scheduler: LRScheduler) -> None:
    """From `make_optimizer` to the run, which is given the optimizer alone."""
    vars(optimizer)["task_scheduler"] = scheduler


def schedule_of(optimizer: Optimizer) -> OwnSchedule | None:
    scheduler = vars(optimizer).pop("task_scheduler", None)
    return OwnSchedule(scheduler) if scheduler else None
