"""Forward passes of the task's loss on a few examples, for the trial, the witness and --check. They leave no trace."""

import copy
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypedDict, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from trainer.config import Config
from trainer.data.examples import make_examples
from trainer.data.fingerprint import digest
from trainer.data.indexed import Rows
from trainer.data.orders import training_jobs
from trainer.data.placement import map_tensors, to_device
from trainer.data.readers import Readers
from trainer.data.records import Tally
from trainer.parallel.ranks import Ranks
from trainer.private.modules import BatchNorm
from trainer.seeding import derive, seed_globals, watching_for_draws
from trainer.training.evaluation import without_gradients
from trainer.training.loss import as_sums, mean_in
from trainer.training.setup import Setup
from trainer.training.spy import Spy
from trainer.training.traces import Traces

T = TypeVar("T")
Looking = Callable[[], AbstractContextManager[nn.Module]]
"""Gives the model to call."""
REENTRANT_WARNING = "None of the inputs have requires_grad"
_MOST_SUMMARISED = 2**16


class Batch(NamedTuple):
    data: Any
    targets: int
    has_drawn: bool
    """Whether collating it took random numbers."""


class Pass(TypedDict):
    """As JSON, since all processes go by what the main one has found."""

    sums: dict[str, float]
    targets: int
    returns_a_mean: bool
    reductions: dict[str, Any]
    output: list[float]
    dropout: list[float]
    classes: list[int]
    broadcast: str | None
    has_drawn: bool
    communicates: bool
    normalises_the_batch: bool
    is_reentrant: bool


class Passes:
    """They run in the mode of training, but without gradients, dropout and a batch's own statistics.

    Every process makes every call. What fails gives None, since a loop may call the loss in a way of its own.
    """

    def __init__(self, setup: Setup, traces: Traces, looking: Looking, ranks: Ranks, device: torch.device) -> None:
        self.setup, self.traces, self._looking, self.ranks, self._device = setup, traces, looking, ranks, device

    def examples(
        self, count: int, of_validation: bool = False, seed: int = 0, times: int = 1
    ) -> tuple[list[Any], str] | None:
        """The first of training or of the first validation set, and a digest of what was given to the transform."""
        task, config = self.setup.task, few_at_a_time(self.setup.config, count, count)
        transform = (task.val_transform if of_validation else None) or task.transform
        task = replace(task, val_transform=None, transform=lambda row: (transform or _itself)(_copy_of(row)))

        def load() -> tuple[list[Any], str]:
            data = next(iter(self.setup.val.values())) if of_validation else self.setup.train
            with closing(Readers()) as readers:
                job, _ = next(
                    training_jobs(task, data, replace(config, seed=0) if of_validation else config, None, None, readers)
                )
            examples = replace(make_examples(task, data, config, training=True), seed=derive(seed, "trial"))
            *_, last = (examples.examples(job, Tally(config.skip_bad_rows, quiet=True)) for _ in range(times))
            return last, digest([job.items])

        return self._loaded(load)

    def batch(self, examples: list[Any]) -> Batch | None:
        def collate() -> Batch:
            maker = make_examples(self.setup.task, Rows(examples), self.setup.config, training=True)
            seed_globals(derive("trial", "collate"))
            with watching_for_draws() as draws:
                data = maker.collated([_copy_of(example) for example in examples])
            return Batch(data, int(maker.count(data)) if maker.count else len(examples), bool(draws))

        return self._loaded(collate)

    def _loaded(self, load: Callable[[], T]) -> T | None:
        found = None
        with self.traces.of_loading(), suppress(Exception):
            found = load()
        return found if self.ranks.everywhere(found is not None) else None

    def run(
        self, batch: Batch | None, noise: tuple[float, int] | None = None, as_at_first: bool = False
    ) -> Pass | None:
        """`noise` is a relative error for each layer, and its seed."""
        found = None
        if batch is not None:
            with suppress(Exception), torch.compiler.set_stance("force_eager"):
                found = without_gradients(partial(self._run, batch, noise, as_at_first))
        return self.ranks.on_main(lambda: found)

    def _run(self, batch: Batch, noise: tuple[float, int] | None, as_at_first: bool) -> Pass:
        spy, outputs = Spy(), list[list[float]]()
        with ExitStack() as stack:
            stack.enter_context(self.traces.of_a_pass(as_at_first))
            model = stack.enter_context(self._looking())
            warned = stack.enter_context(warnings.catch_warnings(record=True, action="always"))
            self._prepare_modules(stack, spy, outputs, noise)
            data = to_device(map_tensors(batch.data, copy_with_gaps), self._device)
            seed_globals(derive("trial"), self._device)
            with watching_for_draws(self._device) as draws, spy:
                returned = self.setup.loss.given(model, data)
        mean = mean_in(returned)
        sums = {name: value for name, value in as_sums(returned, lambda: batch.targets).items() if _is_a_number(value)}
        return Pass(
            sums={name: float(value.detach() if isinstance(value, Tensor) else value) for name, value in sums.items()},
            targets=batch.targets,
            returns_a_mean=mean is not None,
            reductions={name: spy.reduction_of(returned[name] if mean is None else mean) for name in sums},
            output=outputs[0] if outputs else [],
            dropout=sorted(map(float, spy.dropout - {0})),
            classes=spy.classes,
            broadcast=spy.broadcast,
            has_drawn=bool(draws) or batch.has_drawn,
            communicates=spy.communicates,
            normalises_the_batch=spy.normalises_the_batch,
            is_reentrant=any(REENTRANT_WARNING in str(warning.message) for warning in warned or ()),
        )

    def _prepare_modules(self, stack: ExitStack, spy: Spy, outputs: list[Any], noise: tuple[float, int] | None) -> None:
        def begin(*_: Any) -> None:
            spy.models_running += 1

        def end(module: nn.Module, _: Any, output: Any) -> None:
            spy.models_running -= 1
            if module is self.setup.task.model and not outputs:
                arrays = [tensor for tensor in tensors_in(output) if tensor.is_floating_point() and tensor.ndim]
                outputs.extend(map(summary_of, arrays[:1]))

        for model in filter(_takes_hooks, self.traces.modules[: 1 + len(self.setup.task.frozen)]):
            stack.enter_context(model.register_forward_pre_hook(begin, prepend=True))
            stack.enter_context(model.register_forward_hook(end))
        disturb = noise and partial(_disturbed, noise[0], torch.Generator().manual_seed(noise[1]))
        for module in {module: None for model in self.traces.modules for module in model.modules()}:
            if isinstance(module, BatchNorm | nn.RNNBase):
                module.training = False
            if disturb and _takes_hooks(module) and next(module.children(), None) is None:
                stack.enter_context(module.register_forward_pre_hook(disturb))
                stack.enter_context(module.register_forward_hook(disturb, prepend=True))


def few_at_a_time(config: Config, size: int, in_all: int) -> Config:
    """For the first batches alone. Of a stream, they are then the first rows of one shard."""
    return replace(config._in_plain_batches(size, size), lanes=1, shuffle_units=1, shuffle_window=in_all, balance=False)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(value, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return [tensor for tensor in found if tensor.layout == torch.strided and not tensor.is_nested]


def summary_of(tensor: Tensor) -> list[float]:
    """Its typical size, and a sum with random signs, which changes with any element and with their order."""
    flat = (tensor.abs() if tensor.is_complex() else tensor).detach().reshape(-1)
    values = flat[:: len(flat) // _MOST_SUMMARISED | 1].cpu().double().nan_to_num(0, 0, 0).numpy()
    values = np.where(abs(values) < 1e30, values, 0)  # a mask's lowest number depends on the precision
    signs, size = np.random.RandomState(0).randint(2, size=len(values)) * 2 - 1, max(len(values), 1) ** 0.5
    return [float(np.linalg.norm(values) / size), float((values * signs).sum() / size)]


def copy_with_gaps(tensor: Tensor) -> Tensor:
    """Those of a view such as `tokens[:, 1:]`, since a compiled graph fits one layout only."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_contiguous():
        return tensor.clone()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    whole = tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
    return whole.detach().requires_grad_(tensor.requires_grad)  # or the graph would hold for such views only


def _itself(row: Any) -> Any:
    return row


def _copy_of(row: Any) -> Any:
    """A transform may work in place. Tensors are cloned first, since a view's deep copy holds its whole base."""
    return copy.deepcopy(map_tensors(row, lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad)))


def _is_a_number(value: Any) -> bool:
    return isinstance(value, Tensor | int | float | np.number) and getattr(value, "shape", ()) == ()


def _takes_hooks(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def _disturbed(error: float, generator: torch.Generator, _: nn.Module, *passed: Any) -> Any:
    """A hook for a layer's inputs, or for its output."""

    def disturb(value: Any) -> Any:
        if type(value) is not Tensor or not value.is_floating_point() or value.layout != torch.strided:
            return value
        return (value * (1 + error * torch.randn(value.shape, generator=generator).to(value.device))).to(value.dtype)

    return tuple(map(disturb, passed[-1])) if type(passed[-1]) is tuple else disturb(passed[-1])
