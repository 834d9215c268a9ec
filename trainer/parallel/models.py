"""Every model of a run with its backend, and the four methods of Accelerate that must know about all of them.

Under FSDP and DeepSpeed, Accelerate prepares, clips and steps one model only. For the length of a run these methods
stand in for its own, so that one loop serves every launch.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import extract_model_from_parallel
from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.config import Config
from trainer.devices import cpu_step, tuning
from trainer.devices.device import skips_bad_steps
from trainer.errors import InputError
from trainer.lazy import deferred_models
from trainer.messages import warn
from trainer.parallel.accelerator import strategy_of
from trainer.parallel.deepspeed import ONE_OPTIMIZER, DeepSpeedBackend
from trainer.parallel.deepspeed_engines import Engines
from trainer.parallel.fsdp import FSDPBackend
from trainer.parallel.gradients import SharedScale, average_over_processes, clip_any
from trainer.parallel.ranks import Ranks
from trainer.parallel.same_bits import OrderedBackward, SameBitsBackend
from trainer.parallel.strategy import Backend, follow_replacements
from trainer.private.tensors import replaced, trusted_by_the_scaler
from trainer.process import phases


class Models:
    def __init__(self, accelerator: Accelerator, model: nn.Module, config: Config, ranks: Ranks) -> None:
        self.accelerator, self._config, self._ranks = accelerator, config, ranks
        self.strategy = strategy_of(accelerator)
        self._replicated = SameBitsBackend if config.same_bits else Backend
        self.backends: list[Backend] = []
        self.optimizers: list[Any] = []
        """Those that were prepared."""
        self.shared_scale: SharedScale | None = None
        self._prepared: set[Backend] = set()
        self._unwrapped: list[Backend] = []
        """Replicated models that DDP does not hold: unprepared ones, and those that were frozen when prepared."""
        self._engines = Engines()
        self._ordered = OrderedBackward(accelerator, ranks) if config.same_bits else None
        self._accumulating: tuple[Any, ...] = ()
        self._micro_batches: Counter[int] = Counter()
        self._warned_of_clipping = False
        with ExitStack() as self._patches:
            self.first = self._adapted(model)
            for name in ("prepare", "accumulate", "backward", "clip_grad_norm_"):
                self._patches.enter_context(replaced(accelerator, name, getattr(self, name)))
            self._patches = self._patches.pop_all()

    def close(self) -> None:
        self._patches.close()

    def _adapted(self, model: nn.Module) -> Backend:
        if lazy := [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]:
            raise InputError(f"{lazy[0]} of {type(model).__name__} is lazy. Run a batch through that model first")
        deferred_models.refuse_meta(model)
        kind = {"FSDP": FSDPBackend, "DeepSpeed": DeepSpeedBackend}.get(self.strategy, self._replicated)
        self.backends.append(
            backend := self._patches.enter_context(closing(kind(self.accelerator, model, self._ranks)))
        )
        backend.adapt(self._config, is_first=len(self.backends) == 1)
        return backend

    def backend_of(self, module: nn.Module) -> Backend | None:
        """By the model, or by what `prepare` made of it."""
        return next((backend for backend in self.backends if module in (backend.model, backend.prepared)), None)

    def place_frozen(self, module: nn.Module) -> Backend:
        self._prepared.add(backend := self._adapted(module))
        backend.place_frozen()
        return backend

    def take_as_it_is(self, module: nn.Module) -> Backend:
        """For a module that did not pass through `prepare` during this run."""
        deferred_models.make_whole(module)
        backend = self._replicated(self.accelerator, extract_model_from_parallel(module), self._ranks)
        self.backends.append(backend)
        backend.attach(module)
        if self._ranks.size > 1 and not getattr(module, "_is_accelerate_prepared", False):
            self._unwrapped.append(backend)
        return backend

    def attach_first(self, model: nn.Module) -> None:
        if self.first not in self._prepared:  # the loop has called `prepare_model`, or nothing
            self.first.attach(model)

    def start(self, optimizers: list[Any], shares_scale: bool) -> None:
        """Once all is prepared. `shares_scale`: fp16's overflows must hold back more than one optimizer's step."""
        plain, scaler = [plain_optimizer(optimizer) for optimizer in optimizers], self.accelerator.scaler
        # For offloaded gradients, torch's scaler would read its factor on the host without waiting for the copy.
        if scaler is not None and (shares_scale or self.first.state_device != self.accelerator.device):
            self.shared_scale = SharedScale(scaler, optimizers, self.accelerator.device)
        if self.accelerator.device.type == "cpu" and not self.first.sharded and scaler is None:
            self._patches.enter_context(cpu_step.shortened(self.accelerator, plain))
        for backend in self.backends if len(optimizers) > 1 else ():
            backend.allow_frozen_passes()
        for optimizer in plain:
            tuning.remember_signature(optimizer)
            if scaler is not None:
                skips = skips_bad_steps(optimizer, self.first.state_device)
                if skips or any(group.get("fused") for group in optimizer.param_groups):
                    self._patches.enter_context(trusted_by_the_scaler(optimizer, skips))

    def prepare(self, *things: Any, device_placement: Any = None) -> Any:
        """Whatever `device_placement` says, models go to the device, since the batches are there."""
        results = dict.fromkeys(map(id, things))
        optimizers = [thing for thing in things if isinstance(thing, Optimizer)]
        for module in (thing for thing in things if isinstance(thing, nn.Module)):
            is_first = self.first not in self._prepared and self.first.model in module.modules()
            backend = self.first if is_first else self.backend_of(module) or self._adapted(module)
            if backend not in self._prepared:
                own = [optimizer for optimizer in optimizers if backend.is_trained_by(optimizer)]
                if is_first and not own and self.strategy == "DeepSpeed":
                    raise InputError(ONE_OPTIMIZER)
                results |= zip(map(id, own), backend.prepare(module, own), strict=False)
                self._prepared.add(backend)
                if self.strategy == "DDP" and not backend.trained:
                    self._unwrapped.append(backend)
                if isinstance(backend, DeepSpeedBackend) and own:
                    self._engines.add(backend)
            results[id(module)] = backend.prepared
        for optimizer in optimizers:
            results[id(optimizer)] = results[id(optimizer)] or self._prepare_optimizer(optimizer)
            self.optimizers.append(results[id(optimizer)])
        prepared = [
            Accelerator.prepare(self.accelerator, thing) if results[id(thing)] is None else results[id(thing)]
            for thing in things
        ]
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def _prepare_optimizer(self, optimizer: Optimizer) -> Any:
        if self.strategy == "DeepSpeed":
            raise InputError(ONE_OPTIMIZER)
        follow_replacements(optimizer)
        prepared = self.accelerator.prepare_optimizer(optimizer)
        prepared._is_accelerate_prepared = True
        return prepared

    @contextmanager
    def accumulate(self, *models: Any) -> Iterator[None]:
        """Accelerate counts all calls as one series, which two models that take turns would put out of step."""
        self._accumulating, series = models, id(models[0] if models else None)
        self.accelerator.step = self._micro_batches[series]
        self._micro_batches[series] += 1
        in_order = self._ordered.micro_batch(series) if self._ordered else nullcontext()
        with in_order, Accelerator.accumulate(self.accelerator, *models):
            yield

    def backward(self, loss: Tensor, **options: Any) -> None:
        phases.enter("backward")
        if self.shared_scale:
            self.shared_scale.expect_gradients()
        if self._ordered:
            self._ordered.backward(loss, self._trained_parameters(), **options)
            return
        if engines := self._engines.backends:
            trained = [backend for backend in engines if backend.prepared in self._accumulating] or engines[:1]
            self._engines.backward(loss, trained, self.accelerator.sync_gradients, **options)
        else:
            Accelerator.backward(self.accelerator, loss, **options)
        for backend in self._unwrapped if self.accelerator.sync_gradients else ():
            if backend.trained:
                average_over_processes([backend.parameters[name] for name in sorted(backend.trained)], self._ranks)

    def _trained_parameters(self) -> list[Tensor]:
        named = ((backend, name) for backend in self.backends for name in backend.parameters if name in backend.trained)
        return list(dict.fromkeys(backend.parameters[name] for backend, name in named))

    def end_step(self) -> None:
        if self._ordered:
            self._ordered.refuse_open_sums()

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if owners := [b for b in self._engines.backends if not set(b.parameters.values()).isdisjoint(parameters)]:
            return self._deepspeed_norm(owners, max_norm)
        if self.shared_scale:
            self.shared_scale.unscale_owners_of(parameters)
        elif self.strategy in ("single", "DDP") and not any(p.grad.is_sparse for p in parameters if p.grad is not None):
            return Accelerator.clip_grad_norm_(self.accelerator, parameters, max_norm, norm_type)
        elif self.accelerator.scaler is not None:
            self.accelerator.unscale_gradients()
        return clip_any(parameters, max_norm, norm_type)

    def _deepspeed_norm(self, owners: list[DeepSpeedBackend], max_norm: float) -> Tensor:
        """DeepSpeed has clipped already."""
        if (max_norm != (self._config.clip or torch.inf) or len(owners) > 1) and not self._warned_of_clipping:
            self._warned_of_clipping = True
            warn("DeepSpeed clips each model by itself, to --clip, whatever the loop gives to clip_grad_norm_")
        return torch.tensor([float(owner.engine.get_global_grad_norm() or 0) for owner in owners]).norm()


def plain_optimizer(optimizer: Any) -> Any:
    """torch's optimizer, inside the wrappers of Accelerate and DeepSpeed."""
    if isinstance(optimizer, DeepSpeedOptimizerWrapper):
        return optimizer.optimizer.optimizer
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
