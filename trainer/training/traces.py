"""Undoes what a pass of the task leaves behind, where that pass is no part of the run."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer.messages import quiet
from trainer.parallel.buffers import saved_buffers
from trainer.private.modules import buffer_slots
from trainer.seeding import borrowed_globals
from trainer.task import Task
from trainer.training.helpers import helpers_of
from trainer.training.loss import given_loss
from trainer.training.plain_state import PlainState

# Of the weights, the smallest are copied: many for the first pass, and later few, beside those that it wrote to.
_FIRST_COPIED_BYTES, _LATER_COPIED_BYTES = 2**30, 2**24


class Traces:
    def __init__(self, task: Task, models: list[nn.Module], device: torch.device, is_sharded: bool) -> None:
        is_pure, self._device = task._hints.has_pure_loss, device
        self.modules = [*models, *helpers_of(task)]
        saved = {buffer for model in models for buffer in model.buffers()}
        unsaved = [buffer for module in self.modules for buffer in module.buffers() if buffer not in saved]
        self.of_the_loss = PlainState([] if is_pure else [given_loss(task), *self.modules, *unsaved])
        self.of_the_data = PlainState([] if is_pure else [task.transform, task.val_transform, task.collate, task.count])
        self._most_bytes = 0 if is_pure or is_sharded else _FIRST_COPIED_BYTES
        self._written: set[Tensor] = set()

    @contextmanager
    def of_a_pass(self, as_at_first: bool = False) -> Iterator[None]:
        """`as_at_first`: during the block, the functions' own state is what it was at the start."""
        with (
            borrowed_globals(self._device),
            _put_back(self.modules),
            self._weights_put_back(),
            self.of_the_loss.put_back(as_at_first),
        ):
            yield

    @contextmanager
    def of_loading(self) -> Iterator[None]:
        with quiet(), borrowed_globals(), self.of_the_data.put_back():
            yield

    @contextmanager
    def _weights_put_back(self) -> Iterator[None]:
        """A forward pass may write to a parameter or a plain attribute, as a codebook does."""
        modules = (module for model in self.modules for module in model.modules() if self._most_bytes)
        held: Any = (value for module in modules for value in (*module.parameters(False), *vars(module).values()))
        plain = {value for value in held if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided}
        tensors = sorted((tensor for tensor in plain if not tensor.is_meta), key=lambda tensor: tensor.nbytes)
        totals = itertools.accumulate(tensor.nbytes for tensor in tensors)
        copies = [
            (tensor, tensor.detach().to("cpu", copy=True))
            for tensor, total in zip(tensors, totals, strict=True)
            if total <= self._most_bytes or tensor in self._written
        ]
        try:
            yield
        finally:
            self._most_bytes = min(self._most_bytes, _LATER_COPIED_BYTES)
            for tensor, before in copies:
                if tensor.shape == before.shape and not before.equal(tensor.detach().cpu()):
                    tensor.data.copy_(before)
                    self._written.add(tensor)


@contextmanager
def _put_back(models: list[nn.Module]) -> Iterator[None]:
    """Buffers, and the attributes in which a module counts its calls or keeps a cache."""
    modules = [module for model in models for module in model.modules()]
    attributes = [dict(vars(module)) for module in modules]
    buffers = [dict(buffer_slots(module)) for module in modules]
    saved = (getattr(*place) for model in models for place in saved_buffers(model).values())
    values = [(buffer, buffer.clone()) for buffer in saved if not buffer.is_sparse]
    try:
        yield
    finally:
        for module, own, bound in zip(modules, attributes, buffers, strict=True):
            for entries, before in ((vars(module), own), (buffer_slots(module), bound)):
                entries.clear()
                entries.update(before)
        with torch.no_grad():
            for buffer, value in values:
                (buffer if buffer.shape == value.shape else buffer.resize_(value.shape)).copy_(value)
