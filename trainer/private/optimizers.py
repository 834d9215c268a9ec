"""torch's loss scaler and schedulers."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from trainer.scoped import replaced


def scale_of(scaler: Any) -> Tensor:
    """`get_scale` waits for the device."""
    return scaler._scale.clone()


def report_overflow(scaler: Any, optimizer: Any, overflowed: Any) -> None:
    """The scaler skips a step for gradients that are not finite. This adds our other reasons, without waiting."""
    for found_inf in scaler._found_inf_per_device(optimizer).values():
        found_inf.add_(overflowed).clamp_(max=1)


def trusted_by_the_scaler(optimizer: Any, is_trusted: bool) -> AbstractContextManager[None]:
    """The scaler leaves it to fused optimizers alone to skip an overflowed step, and for others waits to look."""
    return replaced(optimizer, "_step_supports_amp_scaling", is_trusted)


def inner_schedulers(scheduler: Any) -> list[Any]:
    """SequentialLR and ChainedScheduler do not list their parts."""
    return list(getattr(scheduler, "_schedulers", ()))
