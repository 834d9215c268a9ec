"""Passes over the run's first micro-batches that leave no trace in weights, buffers, generators or data order."""

import gc
import itertools
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainer.data.examples import make_examples
from trainer.data.orders import training_jobs
from trainer.data.placement import map_tensors, to_device
from trainer.data.readers import Readers
from trainer.parallel.piece import Piece
from trainer.parallel.ranks import Ranks
from trainer.seeding import derive, seed_globals, watching_for_draws
from trainer.training.learners import Learners
from trainer.training.passes import REENTRANT_WARNING, copy_with_gaps, few_at_a_time
from trainer.training.rollouts import rolled_out
from trainer.training.setup import Setup
from trainer.training.traces import Traces

# It lifts the gradients of a mean above fp16's smallest numbers, and leaves room below its largest.
_LOSS_SCALE = 256.0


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

    def __init__(self, setup: Setup, learners: Learners, traces: Traces, ranks: Ranks) -> None:
        self._setup, self._strategies, self._traces = setup, learners.models.strategies, traces
        self._accelerator, self._first = learners.models.accelerator, learners.models.first
        self._learners, self._ranks = learners, ranks

    def batches(self, size: int, count: int) -> list[tuple[Any, int]]:
        """Micro-batches for the loss, with their counts."""
        setup = self._setup
        config = replace(few_at_a_time(setup.config, size, size * count), balance=setup.config.balance)
        found: list[tuple[Any, int]] = []
        with self._traces.of_loading(), closing(Readers()) as readers:
            examples = make_examples(setup.task, setup.train, config, training=True)
            for job, _ in itertools.islice(training_jobs(setup.task, setup.train, config, None, None, readers), count):
                if (loaded := examples[job]).error:
                    raise loaded.error
                found += zip(loaded.batches, loaded.counts, strict=True)
        return [self._rolled_out(*batch) for batch in found] if setup.task.rollout else found

    def _rolled_out(self, batch: Any, count: int) -> tuple[Any, int]:
        task, placed = self._setup.task, to_device(batch, self._accelerator.device)
        with self._traces.of_a_pass():
            ((_, done),) = rolled_out(task, [(0, placed)], self._learners, self._ranks, self._setup.config.seed)
        return done, int(task.count(done)) if task.count else count

    @contextmanager
    def _trying(self, batch: Any, count: int) -> Iterator[Any]:
        device = self._accelerator.device
        with ExitStack() as stack:
            stack.enter_context(self._traces.of_a_pass())
            stack.enter_context(self._setup.loss.counting(count))
            for strategy in self._strategies:
                stack.enter_context(strategy.trying())
            seed_globals(derive(self._setup.config.seed, "trial"), device)
            yield to_device(map_tensors(batch, copy_with_gaps), device)

    def run(self, batch: Any, count: int) -> Outcome:
        """A forward and a backward pass of the task's loss, as it is now."""
        with self._trying(batch, count) as placed, watching_for_draws(self._accelerator.device) as draws:
            loss = self._setup.task.loss(self._first.prepared, placed)["loss"] / max(count, 1)
            gradients = self._first.trial_gradients(loss * _LOSS_SCALE)
            norms = [Piece.of(gradient.to_dense()).data.abs().float().norm().cpu() for gradient in gradients]
        return Outcome(loss.detach().float().cpu(), torch.tensor(norms) / _LOSS_SCALE, bool(draws))

    def starves_a_weight(self, batch: Any, count: int) -> bool:
        """Whether one lies in a reentrant checkpoint whose inputs need no gradient, so that it gets none."""
        with self._trying(batch, count) as placed, warnings.catch_warnings(record=True, action="always") as warned:
            if not torch.is_grad_enabled():
                return False
            with _Starvation(warned) as starvation:
                loss = self._setup.task.loss(self._first.prepared, placed)["loss"]
            if self._first.sharded:  # it expects a backward pass
                self._first.trial_gradients(loss)
        return starvation.has_met_a_weight

    def free_memory(self) -> None:
        """After a pass that failed, whose tensors are held by its traceback."""
        gc.collect()
        getattr(torch.get_device_module(self._accelerator.device), "empty_cache", lambda: None)()


class _Starvation(TorchFunctionMode):
    """torch warns as such a block begins. It has ended once an operator records a graph, or gets a result of one."""

    def __init__(self, warned: Any) -> None:
        super().__init__()
        self._warned, self._is_inside, self.has_met_a_weight = warned, False, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._is_inside |= any(REENTRANT_WARNING in str(warning.message) for warning in self._warned)
        self._warned.clear()
        tracked = [value for value in args if isinstance(value, Tensor) and value.requires_grad]
        if torch.is_grad_enabled() or not all(tensor.is_leaf for tensor in tracked):
            self._is_inside = False
        self.has_met_a_weight |= self._is_inside and bool(tracked)
        return func(*args, **(kwargs or {}))
