"""Passes over the run's first micro-batches that leave no trace in weights, buffers, generators or data order."""

import gc
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.examples import make_examples
from trainer.data.orders import training_jobs
from trainer.data.placement import map_tensors, to_device
from trainer.data.readers import Readers
from trainer.messages import quiet
from trainer.parallel.buffers import saved_buffers
from trainer.parallel.piece import Piece
from trainer.private.modules import buffer_slots
from trainer.seeding import borrowed_globals, derive, global_state, seed_globals
from trainer.training.helpers import helpers_of
from trainer.training.learners import Learners
from trainer.training.setup import Setup

# It lifts the gradients of a mean above fp16's smallest numbers, and leaves room below its largest.
_LOSS_SCALE = 256.0
_MOST_COPIED_BYTES = 2**30


@dataclass(frozen=True)
class Outcome:
    loss: Tensor
    norms: Tensor
    """Of each trained parameter's gradient."""
    has_drawn: bool

    def is_finite(self) -> bool:
        return bool(self.loss.isfinite() & self.norms.isfinite().all())

    def difference_from(self, plain: "Outcome", tolerance: float) -> str | None:
        """Random numbers are drawn otherwise by the compiler, so with dropout this only sees what is far off."""
        if not plain.is_finite():
            return None
        tolerance = 1.0 if plain.has_drawn else tolerance
        if not (self.loss - plain.loss).abs() <= tolerance * plain.loss.abs().clamp_min(1):
            return f"it gives a loss of {self.loss:.6g} for {plain.loss:.6g}"
        if not (self.norms - plain.norms).norm() <= 5 * tolerance * plain.norms.norm():
            return f"it gives a gradient norm of {self.norms.norm():.6g} for {plain.norms.norm():.6g}"
        return None


class Trial:
    """Every process takes the same batches, also on a resume. The compiler fits its kernels to the first it sees."""

    def __init__(self, setup: Setup, learners: Learners) -> None:
        self._setup, self._strategies = setup, learners.models.strategies
        self._accelerator, self._first = learners.models.accelerator, learners.models.first
        self._modules = [*(strategy.model for strategy in self._strategies), *helpers_of(setup.task)]

    def batches(self, size: int, count: int) -> list[tuple[Any, int]]:
        """Micro-batches on the host, with their counts. Of a stream, they are the first rows of one shard."""
        setup = self._setup
        config = replace(
            setup.config, batch_size=size, micro_batch_size=size, lanes=1, shuffle_units=1, shuffle_window=size * count
        )
        found: list[tuple[Any, int]] = []
        with quiet(), borrowed_globals(), closing(Readers()) as readers:
            examples = make_examples(setup.task, setup.train, config, training=True)
            for job, _ in itertools.islice(training_jobs(setup.task, setup.train, config, None, None, readers), count):
                if (loaded := examples[job]).error:
                    raise loaded.error
                found += zip(loaded.batches, loaded.counts, strict=True)
        return found

    def run(self, batch: Any, count: int) -> Outcome:
        """A forward and a backward pass of the task's loss, as it is now."""
        device, task = self._accelerator.device, self._setup.task
        with ExitStack() as stack:
            stack.enter_context(borrowed_globals(device))
            stack.enter_context(_put_back(self._modules))
            if not task._hints.has_pure_loss and not self._first.sharded:
                stack.enter_context(_weights_put_back(self._modules))
            for strategy in self._strategies:
                stack.enter_context(strategy.trying())
            seed_globals(derive(self._setup.config.seed, "trial"), device)
            before = global_state(device)
            sums = task.loss(self._first.prepared, to_device(map_tensors(batch, _copy), device))
            loss = sums["loss"] / max(count, 1)
            gradients = self._first.trial_gradients(loss * _LOSS_SCALE)
            norms = [Piece.of(gradient.to_dense()).data.abs().float().norm().cpu() for gradient in gradients]
            after = global_state(device)
        has_drawn = any(isinstance(state, Tensor) and not state.equal(after[name]) for name, state in before.items())
        return Outcome(loss.detach().float().cpu(), torch.tensor(norms) / _LOSS_SCALE, has_drawn)

    def free_memory(self) -> None:
        """After a pass that failed, whose tensors are held by its traceback."""
        gc.collect()
        getattr(torch.get_device_module(self._accelerator.device), "empty_cache", lambda: None)()


def _copy(tensor: Tensor) -> Tensor:
    """With the gaps of a view such as `tokens[:, 1:]`, since a compiled graph fits one layout only."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_contiguous():
        return tensor.clone()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    copy = tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
    return copy.detach().requires_grad_(tensor.requires_grad)  # or the graph would hold for such views only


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


@contextmanager
def _weights_put_back(models: list[nn.Module]) -> Iterator[None]:
    """A forward pass may write to a parameter or a plain attribute, as a codebook does. The smallest are copied."""
    modules = (module for model in models for module in model.modules())
    held: Any = (value for module in modules for value in (*module.parameters(False), *vars(module).values()))
    plain = {value for value in held if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided}
    tensors = sorted((tensor for tensor in plain if not tensor.is_meta), key=lambda tensor: tensor.nbytes)
    totals = itertools.accumulate(tensor.nbytes for tensor in tensors)
    copies = [
        (tensor, tensor.detach().to("cpu", copy=True))
        for tensor, total in zip(tensors, totals, strict=True)
        if total <= _MOST_COPIED_BYTES
    ]
    try:
        yield
    finally:
        for tensor, before in copies:
            if tensor.shape == before.shape and not before.equal(tensor.detach().cpu()):
                tensor.data.copy_(before)
