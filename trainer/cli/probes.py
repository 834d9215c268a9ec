"""The checks that look at a task directly: at its data, its model, and its loss on a few batches."""

import itertools
import math
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.data.examples import Job, make_examples
from trainer.data.fingerprint import digest
from trainer.data.indexed import Rows, plain_label
from trainer.data.opening import Single, fingerprint, singles
from trainer.data.orders import training_jobs
from trainer.data.placement import map_tensors, to_device
from trainer.data.records import Tally
from trainer.devices.device import default_device
from trainer.devices.precision import rounding_of
from trainer.errors import TrainerError, listing
from trainer.parallel.buffers import held_still
from trainer.parallel.gradients import clip_any
from trainer.parallel.ranks import Ranks
from trainer.rules import Rules, following
from trainer.seeding import seed_globals
from trainer.speed.head import IGNORED, LOSS_OPERATORS
from trainer.training.evaluation import evaluation_mode, without_gradients
from trainer.training.helpers import helpers_of, place_helpers
from trainer.training.optim import make_optimizer
from trainer.training.outputs import Outputs
from trainer.training.passes import Passes
from trainer.training.reduction import judge_the_loss
from trainer.training.setup import Setup
from trainer.training.sums import Sums, Totals
from trainer.training.traces import Traces

_SCAN_SECONDS, _OVERFIT_SECONDS, _OVERFIT_STEPS = 4, 20, 1000


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


class Coupled(Exception):
    """No fault in itself, but the promise that the launch does not change the run ends here."""


class _BadLabel(Failed):
    pass


class _CrossEntropySpy(TorchFunctionMode):
    """Sees what goes into cross-entropy, before a bad label can crash a GPU. It also turns label smoothing off."""

    classes: int | None = None
    got_probabilities = broadcast_a_column = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss):
            scores, labels = args[0].detach(), args[1]
            self.classes = scores.shape[min(1, scores.ndim - 1)]
            if not labels.is_floating_point():
                _require_in_range(labels[labels != kwargs.get("ignore_index", -100)].flatten().tolist(), self.classes)
            self.got_probabilities |= bool(
                (scores >= 0).all() and ((scores.sum(min(1, scores.ndim - 1)) - 1).abs() < 1e-3).all()
            )
            kwargs = kwargs | {"label_smoothing": 0.0} if func is F.cross_entropy else kwargs
        elif func in LOSS_OPERATORS:
            self.classes, labels = len(args[1]), args[2]
            _require_in_range(labels[labels != IGNORED].tolist(), self.classes)
        elif getattr(func, "__name__", "") in ("sub", "__sub__") and all(isinstance(arg, Tensor) for arg in args[:2]):
            flat, column = sorted((tuple(arg.shape) for arg in args[:2]), key=len)
            self.broadcast_a_column |= column == (*flat, 1) and flat > (1,)
        return func(*args, **kwargs)


def _require_in_range(labels: Iterable[Any], classes: int) -> None:
    if (bad := next((n for n in labels if type(n) is int and not 0 <= n < classes), None)) is not None:
        raise _BadLabel(f"a label is {bad}, and the model has {classes} outputs. Number classes from 0, or add outputs")


def _for_a_while(items: Iterable[Any], most: int) -> Iterator[Any]:
    deadline = time.monotonic() + _SCAN_SECONDS
    for item in itertools.islice(items, most):
        yield item
        if time.monotonic() > deadline:
            return


class Probes:
    """Each method is a check: it returns what it found, or raises Failed with the remedy."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._task = setup, setup.task
        self._device = default_device()
        self._model, self._spy = setup.task.model.to(self._device), _CrossEntropySpy()
        for module in setup.task.frozen.values():
            module.to(self._device)
        place_helpers(helpers_of(setup.task), [self._model], self._device)

    def _batches(self, size: int, micro: int | None = None) -> Iterator[list[tuple[Any, int]]]:
        """For each `size` training examples, their micro-batches with counts."""
        config = self._setup.config._in_plain_batches(size, micro or size)
        examples = make_examples(self._task, self._setup.train, config, training=True)
        for job, _ in training_jobs(self._task, self._setup.train, config, None):
            yield self._loaded(examples[job])

    def _loaded(self, loaded: Any) -> list[tuple[Any, int]]:
        if loaded.error:
            raise loaded.error
        found = [(to_device(batch, self._device), n) for batch, n in zip(loaded.batches, loaded.counts, strict=True)]
        if (task := self._task).rollout is None:
            return found
        with evaluation_mode([self._model], self._device), torch.no_grad():
            found = [(task.rollout(self._model, batch), n) for batch, n in found]
        return [(batch, int(task.count(batch)) if task.count else n) for batch, n in found]

    def _loss(self, batch: Any, count: int) -> Mapping[str, Any]:
        with self._setup.loss.counting(count):
            return self._setup.loss(self._model, batch)

    @cached_property
    def _batch(self) -> tuple[Any, int]:
        return next(self._batches(8))[0]

    def _sums(self, batch: Any, count: int = 1, seed: int = 0) -> dict[str, float]:
        def work() -> dict[str, float]:
            seed_globals(seed, self._device)
            sums = Sums()
            sums.add(self._loss(map_tensors(batch, torch.clone), count))
            return Totals.of_processes([sums.read()]).sums

        with evaluation_mode([self._model], self._device), held_still([self._model]), self._spy:
            return without_gradients(work)

    def _validation_batch(self, val: Single) -> Any:
        items = torch.arange(min(4, len(val))).numpy() if isinstance(val, Rows) else [*self._raw_rows(val, 4)]
        config = replace(self._setup.config, micro_batch_size=4)
        loaded = make_examples(self._task, val, config, training=False)[Job(items, 0)]
        ((batch, _),) = self._loaded(loaded)
        if outputs := self._task.outputs:
            with evaluation_mode([self._model], self._device), held_still([self._model]):
                found = without_gradients(lambda: outputs(self._model, batch))
            Outputs(Ranks(alone=True)).add(found, loaded.sizes[0])
        return batch

    def _raw_rows(self, data: Single, most: int) -> Iterator[Any]:
        if not isinstance(data, Rows):
            yield from _for_a_while(data.in_order(Tally(skip_bad=True, quiet=True)), most)
            return
        for index in _for_a_while(range(len(data)), most):
            if data.may_draw:
                seed_globals(0)
            yield data.row(index)

    def shapes(self) -> str:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Using a target size")
                batches = [self._batch[0], next(self._batches(3))[0][0]]
                for batch in (*batches, *map(self._validation_batch, self._setup.val.values())):
                    self._sums(batch)
        except _BadLabel:
            raise Skipped("a label is out of range") from None
        except TrainerError:
            raise
        except Exception as error:
            frames = [
                frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename
            ]
            own = [frame for frame in frames if Path(__file__).parent.parent not in Path(frame.filename).parents]
            place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
            raise Failed(f"{str(error).rstrip('.')}{place}. Make the batch, the model and the loss agree") from error
        shapes: list[str] = []
        map_tensors(self._batch[0], lambda tensor: shapes.append(str(list(tensor.shape))))
        return f"a batch of 8 holds {listing(shapes)}"

    def labels_in_range(self) -> str:
        seen = 0
        for [(batch, _)] in _for_a_while(self._batches(16), 64):
            self._sums(batch)
            if self._spy.classes is None:
                raise Skipped("the loss uses no cross-entropy")
            seen += 16
        if (key := self._task.label) is not None and isinstance(self._setup.train, Rows) and not self._task.transform:
            _require_in_range(
                (plain_label(row[key]) for row in self._raw_rows(self._setup.train, 10**6)), self._spy.classes or 0
            )
        return f"0 to {(self._spy.classes or 0) - 1}, in {seen:,} examples"

    def finite_inputs(self) -> str:
        train, seen = self._setup.train, 0
        for [(batch, _)] in _for_a_while(self._batches(32), -(-len(train) // 32) if isinstance(train, Rows) else 200):
            tensors: list[Tensor] = []
            map_tensors(batch, tensors.append)
            if bad := [tensor for tensor in tensors if tensor.isnan().any()]:
                step = seen // self._setup.config.batch_size + 1
                raise Failed(f"a tensor {list(bad[0].shape)} holds NaN, near step {step}. Fill or drop missing values")
            seen += 32
        return f"in {seen:,} examples"

    def separate_splits(self) -> str:
        setup = self._setup
        if not setup.val:
            raise Skipped("the task has no validation data")
        remedy = 'so validation flatters the model. Split before you copy or augment, or use val_data="holdout"'
        train, val = (
            Counter(digest([row]) for data in sets.values() for row in self._raw_rows(data, 100_000))
            for sets in (singles(setup.train), setup.val)
        )
        shared = sum(count for key, count in val.items() if key in train)
        stored = (data for data in setup.val.values() if isinstance(data, Rows) and not data.may_draw)
        if set(map(fingerprint, singles(setup.train).values())) & set(map(fingerprint, stored)):
            raise Failed(f"the training and validation data are the same, {remedy}")
        # Data with few possible rows repeats by nature. That shows inside the training split too.
        natural = sum(count for count in train.values() if count > 1) / train.total() * val.total()
        if shared > natural + 3 * math.sqrt(natural):
            raise Failed(f"{shared:,} of {val.total():,} validation examples are also in training, {remedy}")
        repeats = f"; {shared:,} are equal, no more than repeat within training" if shared else ""
        return f"{train.total():,} training and {val.total():,} validation examples compared{repeats}"

    def layers_registered(self) -> str:
        models = (self._model, *self._task.frozen.values())
        known = {id(part) for model in models for part in (*model.modules(), *model.parameters())}

        def hides(value: Any, depth: int = 3) -> bool:
            if isinstance(value, nn.Module):
                return any(id(parameter) not in known for parameter in value.parameters())
            if isinstance(value, list | tuple | set | dict) and depth:
                return any(hides(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value))
            return isinstance(value, nn.Parameter) and id(value) not in known

        modules = self._model.named_modules()
        if hidden := [f"{path}.{name}".lstrip(".") for path, m in modules for name, v in vars(m).items() if hides(v)]:
            raise Failed(
                f"{listing(hidden)} holds layers in a plain list or dict, so they are never trained, moved or saved. "
                "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList"
            )
        return f"{len(list(self._model.modules()))} modules"

    def starting_loss(self) -> str:
        batch, count = self._batch
        loss, classes = self._sums(batch, count)["loss"] / max(count, 1), self._spy.classes
        if self._spy.got_probabilities:
            raise Failed("cross-entropy is given probabilities. Take the softmax out of the model, and pass logits")
        chance = f"; chance among {classes:,} classes gives {math.log(classes):.3f}" if classes else ""
        if not (0 <= loss <= 1.5 * math.log(classes) + 1 if classes else abs(loss) <= 100):
            raise Failed(
                f"it is {loss:.4g} for each counted example{chance}. Scale the inputs and targets to about 1, start "
                "the last layer small, and if the loss sums over tokens give the task a `count`"
            )
        return f"{loss:.3f}{chance}"

    def loss_adds_up(self) -> str:
        setup, models = self._setup, [self._model, *self._task.frozen.values()]
        traces = Traces(self._task, models, self._device, is_sharded=False)
        setup = replace(setup, config=replace(setup.config, micro_batch_size=8))
        passes = Passes(setup, traces, lambda: nullcontext(self._model), Ranks(alone=True), self._device)
        finding = judge_the_loss(passes, max(1e-3, 4 * rounding_of(models, setup.config, self._device)), slack=0)
        if finding.fault:
            raise Failed(finding.fault)
        if finding.coupling is None:
            return "a batch gives the sum of its parts"
        self._spy.broadcast_a_column = False
        self._sums(self._batch[0])
        if self._spy.broadcast_a_column:
            raise Failed(f"{finding.coupling}. Shapes such as [N, 1] and [N] are broadcast against each other")
        raise Coupled(
            f"it couples the examples of a batch: {finding.coupling}. Give one --micro-batch-size on every launch, or "
            'compute it over the global batch, as under "A loss that couples examples" in docs/editing-the-loop.md'
        )

    def repeatable_evaluation(self) -> str:
        first, second = (self._sums(*self._batch, seed)["loss"] for seed in (0, 1))
        if math.isfinite(first) and not math.isclose(first, second, rel_tol=1e-6):
            raise Failed(
                f"the same batch gives {first:.6g} and then {second:.6g} in eval mode. Pass training=self.training "
                "to F.dropout, and draw noise only while training"
            )
        return "the same batch gives the same loss"

    def finite_gradients(self) -> str:
        trainable = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        self._model.zero_grad()
        with self._spy:
            losses = [self._loss(*counted)["loss"] for [counted] in itertools.islice(self._batches(8), 3)]
        if not all(loss.requires_grad for loss in losses):
            raise Failed("the loss has no gradient at all. Look for .detach(), .item(), argmax or no_grad on its way")
        torch.stack(losses).sum().backward()
        if unused := [name for name, p in trainable.items() if p.grad is None]:
            raise Failed(f"{listing(unused, 4)} gets no gradient. Use it in forward, with no .detach(), or freeze it")
        if bad := [
            name for name, p in trainable.items() if p.grad is not None and not p.grad.to_dense().isfinite().all()
        ]:
            raise Failed(f"the gradient of {listing(bad, 4)} is not finite. Look for sqrt, log or division at 0")
        return f"for all {len(trainable)} trainable tensors"

    def overfits(self) -> str:
        """In eval mode, so that dropout does not hold the loss up. This check comes last: it changes the model."""
        batch, count = next(self._batches(8 if self._task.count is None else 2))[0]
        config = replace(self._setup.config, lr=min(max(self._setup.config.lr, 3e-4), 3e-3), weight_decay=0)
        with following(Rules(refuses=False)):  # those two settings are not the user's
            optimizer, deadline = make_optimizer(self._task, config), time.monotonic() + _OVERFIT_SECONDS
        losses: list[float] = []
        with evaluation_mode([self._model], self._device), torch.backends.cudnn.flags(enabled=False):
            while len(losses) < _OVERFIT_STEPS and time.monotonic() < deadline:
                optimizer.zero_grad()
                with self._spy:
                    loss = self._loss(batch, count)["loss"] / max(count, 1)
                losses.append(loss.item())
                if losses[-1] <= max(0.15 * losses[0], 0.02) if losses[0] >= 0 else losses[-1] < 2 * losses[0]:
                    return f"from {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses) - 1} steps"
                loss.backward()
                clip_any(list(self._model.parameters()), 1.0, 2)
                optimizer.step()
        progress = f"the loss went from {losses[0]:.3f} to {min(losses):.3f} in {len(losses)} steps"
        if min(losses) < losses[0] / 2 and not all(p.requires_grad for p in self._model.parameters()):
            return f"{progress}, as far as the frozen weights allow"
        if min(losses) < 0.97 * min(losses[: max(1, len(losses) * 3 // 4)]):
            raise Skipped(f"{progress} and was still falling")
        raise Failed(f"{progress} on one batch. Check that the input reaches the output and belongs to its target")
