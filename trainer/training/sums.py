"""What a loss returns: sums over a batch, by name."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.errors import InputError

Loss = Callable[[Any, Any], Mapping[str, Tensor]]


def checked(loss: Loss) -> Loss:
    """The task's loss, with a clear error for what is not a dict of sums."""

    def checked_loss(model: Any, batch: Any) -> Mapping[str, Tensor]:
        sums = loss(model, batch)
        if not isinstance(sums, Mapping) or not isinstance(sums.get("loss"), Tensor):
            got = f"the keys {list(sums)}" if isinstance(sums, Mapping) else f"a {type(sums).__name__}"
            raise InputError(f'the task\'s loss returned {got}. Return {{"loss": a tensor summed over the batch, ...}}')
        for name, value in sums.items():
            if not isinstance(value, Tensor | int | float) or getattr(value, "shape", ()) != ():
                shape = f"has the shape {list(value.shape)}" if hasattr(value, "shape") else "is no number"
                raise InputError(f"the task's {name!r} {shape}. Return one number, summed over the batch")
        return sums

    return checked_loss


def as_vector(sums: Mapping[str, Any], names: list[str], device: torch.device) -> Tensor:
    if len(sums) != len(names) or any(name not in sums for name in names):
        raise InputError(f"the task's loss returned {names} and then {list(sums)}. Return the same names each time")
    values = (sums[name] for name in names)
    return torch.stack(
        [
            v.detach().to(device, torch.float32, non_blocking=True)
            if isinstance(v, Tensor)
            else torch.full((), float(v), device=device)
            for v in values
        ]
    )
