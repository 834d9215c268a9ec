"""Evaluation from sums: every example once, with no trace left on training."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer.backends.ranks import Ranks
from trainer.data.batches import ValidationBatches
from trainer.data.stream import SKIPPED
from trainer.errors import InputError
from trainer.seeding import borrowed_globals, derive, seed_globals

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


@contextmanager
def evaluation_mode(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Each module gets back its own mode, so that a frozen BatchNorm stays frozen."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        # Eager, since a last short batch or a growing sample would each compile the model again.
        with borrowed_globals(device), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes:
            module.training = training


def evaluate(
    model: nn.Module,
    loss: Loss,
    batches: ValidationBatches,
    ranks: Ranks,
    device: torch.device,
    interrupted: Callable[[], bool] = lambda: False,
) -> dict[str, float] | None:
    """Each sum over the count, and the count; None if it was interrupted. Call it inside `evaluation_mode`."""
    names: list[str] = []
    vectors, count = [], 0
    for batch, batch_count, number in batches:
        if interrupted():
            return None
        seed_globals(derive("evaluation", number or 0), device)
        sums = loss(model, batch)
        names = names or sorted(sums)
        if number is not None:
            vectors.append(as_vector(sums, names, device))
            count += batch_count
    own = torch.stack(vectors).cpu().double().sum(0).tolist() if vectors else [0.0] * len(names)
    *totals, total_count, skipped = ranks.sum(*own, count, batches.counts[SKIPPED])
    if not total_count:
        raise InputError("the validation data has no example with a target. Give other validation data")
    figures = {name: total / total_count for name, total in zip(names, totals, strict=True)}
    return figures | {"count": int(total_count)} | ({SKIPPED: int(skipped)} if skipped else {})
