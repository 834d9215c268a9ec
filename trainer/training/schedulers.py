"""What can go wrong when an edited loop uses one of torch's learning-rate schedulers."""

from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LRScheduler

from trainer.errors import InputError
from trainer.messages import warn


def review_schedulers(optimizer: Any, extras: dict[str, Any], changed_flags: set[str]) -> None:
    names = [name for name, extra in extras.items() if isinstance(extra, LRScheduler | AcceleratedScheduler)]
    if not names:
        if any("initial_lr" in group for group in optimizer.param_groups):  # a scheduler's mark
            warn(
                "a resume would start the optimizer's scheduler anew. Add it to run.restore, as in scheduler=scheduler"
            )
    elif "--lr" in changed_flags:
        raise InputError(
            f"another --lr cannot apply, since {names[0]} resumes with the rates that it saved. "
            "Go back to what it was, or use --init-from and another --out"
        )
    elif "--steps" in changed_flags:
        warn(f"{names[0]} resumes with the length that it saved, whatever --steps is now")
