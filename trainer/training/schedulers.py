"""What can go wrong when an edited loop uses a learning-rate scheduler."""

import gc
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from trainer.checkpoint.named_state import is_scheduler
from trainer.errors import InputError
from trainer.messages import warn
from trainer.private.optimizers import inner_schedulers
from trainer.rules import current_rules


def follow_added_groups(extras: Iterable[Any]) -> None:
    """torch's schedulers know only the groups that they were made with. A later one follows the first, at its ratio."""
    for scheduler in (getattr(extra, "scheduler", extra) for extra in extras if is_scheduler(extra)):
        follow_added_groups(inner_schedulers(scheduler))
        first, *later = scheduler.optimizer.param_groups
        for number, group in enumerate(later, 1):
            ratio = group.get("lr_scale", 1) / (first.get("lr_scale") or 1)
            for key in (key for key in first if key not in group and key.endswith(("_lr", "_momentum"))):
                group[key] = first[key] * ratio if key.endswith("_lr") else first[key]
            for name in ("base_lrs", "max_lrs", "lr_lambdas", "base_momentums", "max_momentums"):
                if len(values := list(getattr(scheduler, name, []))) == number:
                    setattr(scheduler, name, [*values, values[0] * ratio if name.endswith("_lrs") else values[0]])


def refuse_changed_rate(extras: dict[str, Any], changed_flags: set[str]) -> None:
    for name in (name for name, extra in extras.items() if is_scheduler(extra)):
        if "--lr" in changed_flags:
            raise InputError(
                f"another --lr cannot apply, since {name} resumes with the rates that it saved. "
                "Go back to what it was, or use --init-from and another --out"
            )
        if "--steps" in changed_flags:
            warn(f"{name} resumes with the length that it saved, whatever --steps is now")


def refuse_prepared_schedulers(extras: dict[str, Any], processes: int) -> None:
    for name, extra in extras.items():
        if isinstance(extra, AcceleratedScheduler) and extra.step_with_optimizer and processes > 1:
            current_rules().refuse(
                f"{name} was prepared, so it takes {processes} steps for one and follows the launch. Do not prepare it"
            )


def refuse_unsaved_schedulers(optimizers: list[Any], extras: dict[str, Any]) -> None:
    if has_unsaved_scheduler(optimizers, extras):
        current_rules().refuse(
            "a resume would start the optimizer's scheduler anew. Add it to run.restore, as in scheduler=scheduler"
        )


def has_unsaved_scheduler(optimizers: list[Any], extras: dict[str, Any]) -> bool:
    # Not every scheduler leaves a mark on its optimizer, but each holds it.
    holders = gc.get_referrers(*optimizers)
    attributes = [holder for holder in holders if type(holder) is dict and "optimizer" in holder]
    found = filter(is_scheduler, [*holders, *(gc.get_referrers(*attributes) if attributes else ())])
    return any(not any(_contains(extra, scheduler) for extra in extras.values()) for scheduler in found)


def _contains(holder: Any, scheduler: Any, depth: int = 4) -> bool:
    """As SequentialLR holds its parts, or an object of the user's own its scheduler."""
    if holder is scheduler or depth == 0:
        return holder is scheduler
    inner = holder if isinstance(holder, list | tuple) else getattr(holder, "__dict__", {}).values()
    return any(_contains(item, scheduler, depth - 1) for item in inner)


class RateWatch:
    """Notices a loop that sets the rate by the step, and so undoes what its scheduler decides."""

    def __init__(self, extras: dict[str, Any]) -> None:
        self._extras = extras
        self._last: dict[str, list[float] | None] = {}

    def before_the_step(self) -> None:
        for name, scheduler in self._extras.items():
            rates: Any = None
            with suppress(AttributeError):  # it is no scheduler, or has not set a rate yet
                rates = scheduler.get_last_lr() if isinstance(scheduler, LRScheduler) else None
            if rates is None or isinstance(rates[0], Tensor) or (last := self._last.setdefault(name, rates)) is None:
                continue
            self._last[name] = list(rates)
            if rates != last and rates[0] != scheduler.optimizer.param_groups[0]["lr"]:
                self._last[name] = None
                current_rules().refuse(
                    f'the loop overwrites the rate that {name} has set. Take out its lines that set group["lr"]'
                )
