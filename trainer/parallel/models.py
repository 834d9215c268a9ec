"""Every model of a run, each with its strategy, and the optimizers that were prepared."""

from contextlib import ExitStack, closing
from typing import Any

import torch.distributed as dist
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.config import Config
from trainer.errors import InputError
from trainer.lazy import deferred_models
from trainer.parallel.ddp import DDP
from trainer.parallel.deepspeed import DeepSpeed
from trainer.parallel.deepspeed_engines import Engines
from trainer.parallel.deepspeed_plugin import ONE_OPTIMIZER
from trainer.parallel.fsdp import FSDP
from trainer.parallel.gradients import SharedScale, average_over_processes
from trainer.parallel.optimizer import PreparedOptimizer, follow_replacements, plain_optimizer, skips_bad_steps
from trainer.parallel.ranks import Ranks
from trainer.parallel.same_bits import OrderedBackward, SameBits
from trainer.parallel.single import Single
from trainer.parallel.strategy import Strategy
from trainer.private.accelerator import is_prepared, register_optimizer
from trainer.private.optimizers import trusted_by_the_scaler


def strategy_of(accelerator: Accelerator) -> str:
    kind = accelerator.distributed_type.value
    return "DDP" if kind.startswith("MULTI_") else {"NO": "single", "DEEPSPEED": "DeepSpeed"}.get(kind, kind)


class Models:
    def __init__(self, accelerator: Accelerator, model: nn.Module, config: Config, ranks: Ranks) -> None:
        self.accelerator, self._config, self._ranks = accelerator, config, ranks
        self.strategy_name = name = strategy_of(accelerator)
        self._unsharded: type[Strategy] = SameBits if config.same_bits else Single if name == "single" else DDP
        self.strategies: list[Strategy] = []
        self.optimizers: list[Any] = []
        self.shared_scale: SharedScale | None = None
        self.ordered_backward = OrderedBackward(accelerator, ranks) if config.same_bits else None
        self.clipped_with_the_first: list[Tensor] = []
        self._prepared: set[Strategy] = set()
        self._unwrapped: list[Strategy] = []
        """Replicated models that DDP does not hold: unprepared ones, and those that were frozen when prepared."""
        with ExitStack() as self._patches:
            self.engines = self._patches.enter_context(closing(Engines()))
            self.first = self._adapted(model)
            self._patches = self._patches.pop_all()

    def close(self) -> None:
        self._patches.close()

    def _adapted(self, model: nn.Module) -> Strategy:
        if lazy := [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]:
            raise InputError(f"{lazy[0]} of {type(model).__name__} is lazy. Run a batch through that model first")
        deferred_models.refuse_meta(model)
        sharded: dict[str, type[Strategy]] = {"FSDP": FSDP, "DeepSpeed": DeepSpeed}
        kind = sharded.get(self.strategy_name, self._unsharded)
        strategy = self._patches.enter_context(closing(kind(self.accelerator, model, self._ranks)))
        self.strategies.append(strategy)
        strategy.adapt(self._config, is_first=len(self.strategies) == 1)
        return strategy

    def strategy_for(self, module: nn.Module) -> Strategy | None:
        """By the model, or by what `prepare` made of it."""
        return next((own for own in self.strategies if module in (own.model, own.prepared)), None)

    def prepare(self, modules: list[nn.Module], optimizers: list[Optimizer]) -> dict[int, Any]:
        """What the loop gets for each, by its `id`."""
        results: dict[int, Any] = {}
        for module in modules:
            is_first = self.first not in self._prepared and self.first.model in module.modules()
            strategy = self.first if is_first else self.strategy_for(module) or self._adapted(module)
            if strategy not in self._prepared:
                own = [optimizer for optimizer in optimizers if strategy.is_trained_by(optimizer)]
                if is_first and not own and self.strategy_name == "DeepSpeed":
                    raise InputError(ONE_OPTIMIZER)
                results |= zip(map(id, own), strategy.prepare(module, own), strict=False)
                self._prepared.add(strategy)
                if self.strategy_name == "DDP" and not strategy.trained:
                    self._unwrapped.append(strategy)
                if isinstance(strategy, DeepSpeed) and own:
                    self.engines.add(strategy)
            results[id(module)] = strategy.prepared
        for optimizer in optimizers:
            results[id(optimizer)] = results.get(id(optimizer)) or self._prepare_optimizer(optimizer)
            self.optimizers.append(results[id(optimizer)])
        return results

    def _prepare_optimizer(self, optimizer: Optimizer) -> Any:
        if self.strategy_name == "DeepSpeed":
            raise InputError(ONE_OPTIMIZER)
        follow_replacements(optimizer)
        if not isinstance(optimizer, AcceleratedOptimizer):
            optimizer = PreparedOptimizer(optimizer, scaler=self.accelerator.scaler)
            register_optimizer(self.accelerator, optimizer)
        return optimizer

    def place_frozen(self, module: nn.Module) -> Strategy:
        self._prepared.add(strategy := self._adapted(module))
        strategy.place_frozen()
        return strategy

    def add_unprepared(self, module: nn.Module) -> Strategy:
        """For a module that did not pass through `prepare` during this run."""
        deferred_models.make_whole(module)
        strategy = self._unsharded(self.accelerator, extract_model_from_parallel(module), self._ranks)
        self.strategies.append(strategy)
        strategy.attach(module)
        if self._ranks.size > 1 and not is_prepared(module):
            self._unwrapped.append(strategy)
        return strategy

    def train_with_the_first(self, modules: list[nn.Module]) -> None:
        """The task's further modules: they start alike on all processes, and are clipped together with its model."""
        self.clipped_with_the_first = [parameter for module in modules for parameter in module.parameters()]
        for parameter in self.clipped_with_the_first if self._ranks.size > 1 else ():
            dist.broadcast(parameter.data, src=0)

    def attach_first(self, model: nn.Module) -> None:
        if self.first not in self._prepared:  # the loop has called `prepare_model`, or nothing
            self.first.attach(model)

    def start(self, optimizers: list[Any], shares_scale: bool) -> None:
        """Once all is prepared. `shares_scale`: fp16's overflows must hold back more than one optimizer's step."""
        scaler = self.accelerator.scaler
        # For offloaded gradients, torch's scaler would read its factor on the host without waiting for the copy.
        if scaler is not None and (shares_scale or self.first.state_device != self.accelerator.device):
            self.shared_scale = SharedScale(scaler, optimizers, self.accelerator.device)
        for strategy in self.strategies if len(optimizers) > 1 else ():
            strategy.allow_frozen_passes()
        for optimizer in map(plain_optimizer, optimizers) if scaler is not None else ():
            skips = skips_bad_steps(optimizer, self.first.state_device)
            if skips or any(group.get("fused") for group in optimizer.param_groups):
                self._patches.enter_context(trusted_by_the_scaler(optimizer, skips))

    def trained_parameters(self) -> list[Tensor]:
        named = ((own, name) for own in self.strategies for name in own.parameters if name in own.trained)
        return list(dict.fromkeys(own.parameters[name] for own, name in named))

    def average_unwrapped_gradients(self) -> None:
        for own in self._unwrapped:
            if own.trained:
                average_over_processes([own.parameters[name] for name in sorted(own.trained)], self._ranks)

    def end_step(self) -> None:
        if self.ordered_backward:
            self.ordered_backward.refuse_open_sums()
