"""The task's loss as the loop calls it. Whatever form the user's function returns, this returns sums."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.config import Config
from trainer.data.batches import FILLER
from trainer.data.placement import map_tensors
from trainer.errors import InputError
from trainer.scoped import setting
from trainer.task import Task
from trainer.training.sums import require_a_number


class Loss:
    def __init__(self, task: Task, config: Config) -> None:
        self.given = self.function = task.loss
        """`function` may be compiled."""
        self._count, self._config = task.count, config
        self.known_count: Callable[[Any], int | None] = lambda batch: None
        """Whoever hands out the batches has counted them on the host already."""
        self.on_first_training_call: Callable[[Tensor], None] | None = None

    def __call__(self, *arguments: Any, **options: Any) -> Mapping[str, Any]:
        batch = arguments[1] if len(arguments) > 1 else options.get("batch")
        returned, is_traced = self.function(*arguments, **options), torch.compiler.is_compiling()
        count = None if is_traced else self.known_count(batch)
        sums = as_sums(returned, lambda: self._counted(batch) if count is None else max(count, 0))
        if not is_traced and sums["loss"].requires_grad and (tell := self.on_first_training_call):
            self.on_first_training_call = None
            tell(sums["loss"])
        if count == FILLER:
            return {name: _times_zero(value) for name, value in _as_nothing(sums).items()}
        return _as_nothing(sums) if count == 0 else sums

    def counting(self, count: int) -> AbstractContextManager[None]:
        """For a block with one batch."""
        return setting(self, "known_count", lambda _: count)

    def _counted(self, batch: Any) -> Any:
        """One that the loop has made itself."""
        if self._count is None:
            return self._config.micro_batch_size
        try:
            return self._count(batch)
        except (TypeError, RuntimeError):  # it was written for the host, where batches are counted
            return self._count(map_tensors(batch, Tensor.cpu))


def given_loss(task: Task) -> Callable[..., Any]:
    return task.loss.given if isinstance(task.loss, Loss) else task.loss


def mean_in(returned: Any) -> Tensor | None:
    """None for a dict of sums. A model's output may be a mapping too."""
    found = returned if isinstance(returned, Tensor) else getattr(returned, "loss", None)
    return found if isinstance(found, Tensor) else None


def as_sums(returned: Any, count: Callable[[], Any]) -> Mapping[str, Any]:
    if (mean := mean_in(returned)) is not None:
        if mean.numel() != 1:
            raise InputError(f"the task's loss has the shape {list(mean.shape)}. Return its mean, which is one number")
        return {"loss": mean.reshape(()).to(torch.promote_types(mean.dtype, torch.float32)) * count()}
    if isinstance(returned, Mapping) and isinstance(returned.get("loss"), tuple):
        raise InputError(
            "the task's 'loss' is a pair, but the loop divides it before the batch's end. Return the sum alone, "
            "and give the task a `count` for its divisor"
        )
    if not isinstance(returned, Mapping) or not isinstance(returned.get("loss"), Tensor):
        got = f"the keys {list(returned)}" if isinstance(returned, Mapping) else f"a {type(returned).__name__}"
        remedy = (
            "A model's output has a loss only if the model was given its labels"
            if hasattr(returned, "loss")
            else 'Return the mean as a tensor, or {"loss": a tensor summed over the batch, ...}'
        )
        raise InputError(f"the task's loss returned {got}. {remedy}")
    require_a_number("loss", returned["loss"])
    return returned


def _as_nothing(sums: Mapping[str, Any]) -> Mapping[str, Any]:
    """A mean over no targets is 0 / 0. Its backward pass still runs, since the other processes wait for it."""
    if (loss := sums["loss"]).isnan():
        for node in graph_of(loss):
            if not hasattr(node, "variable"):  # a weight's own node outlives this pass
                node.register_hook(lambda gradients, _: tuple(map(_finite, gradients)))
    return {name: _without_nan(value) for name, value in sums.items()}


def _times_zero(value: Any) -> Any:
    return tuple(map(_times_zero, value)) if isinstance(value, tuple) else value * 0


def _finite(gradient: Tensor | None) -> Tensor | None:
    return gradient if gradient is None or gradient.is_sparse else gradient.where(gradient.isfinite(), 0)


def _without_nan(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_without_nan, value))
    if isinstance(value, Tensor):
        return value.where(~value.isnan(), 0)
    return 0.0 if isinstance(value, float | np.floating) and math.isnan(value) else value


def graph_of(loss: Tensor) -> Iterator[Any]:
    """Its autograd nodes. One that stands for a leaf has it as `variable`."""
    seen: set[Any] = {None}
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]
