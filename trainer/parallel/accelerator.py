"""Our `Accelerator`.

Under FSDP and DeepSpeed, Accelerate prepares, clips and steps one model only. During a run the four methods here know
all of its models, so that one loop serves every launch. Outside a run they are Accelerate's own.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.config import Config
from trainer.parallel.deepspeed import DeepSpeed
from trainer.parallel.gradients import clip_any
from trainer.parallel.models import Models
from trainer.parallel.process_settings import ProcessSettings
from trainer.parallel.ranks import Ranks
from trainer.process import phases
from trainer.process.host import filter_warnings
from trainer.rules import current_rules
from trainer.scoped import setting


class TrainerAccelerator(Accelerator):
    def __init__(self, process_settings: ProcessSettings, **options: Any) -> None:
        super().__init__(**options)
        self.process_settings = process_settings
        self._run_models: Models | None = None

    @contextmanager
    def running(self, model: nn.Module, config: Config, ranks: Ranks) -> Iterator[Models]:
        """For the length of a run, whose first model this is."""
        if self.num_processes > 1:
            # Accelerate and DeepSpeed call these by their old names, which is nothing that a user can mend.
            filter_warnings("ignore", r"`(broadcast_buffers|torch\.distributed\.\w+)` is dep", FutureWarning)
        self._accumulating: tuple[Any, ...] = ()
        self._micro_batches: Counter[int] = Counter()
        self._clip, self._has_warned_of_clipping = config.clip or torch.inf, False
        with closing(Models(self, model, config, ranks)) as models, setting(self, "_run_models", models):
            yield models

    def prepare(self, *things: Any, device_placement: Any = None) -> Any:
        """Whatever `device_placement` says, a run's models go to the device, since the batches are there."""
        if (models := self._run_models) is None:
            with self.process_settings.applied():
                return super().prepare(*things, device_placement=device_placement)
        modules = [thing for thing in things if isinstance(thing, nn.Module)]
        ours = models.prepare(modules, [thing for thing in things if isinstance(thing, Optimizer)])
        prepared = [ours[id(thing)] if id(thing) in ours else Accelerator.prepare(self, thing) for thing in things]
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    @contextmanager
    def accumulate(self, *models: Any) -> Iterator[None]:
        """Accelerate counts all calls as one series, which two models that take turns would put out of step."""
        in_order: Any = nullcontext()
        if self._run_models:
            self._accumulating, series = models, id(models[0] if models else None)
            self.step = self._micro_batches[series]
            self._micro_batches[series] += 1
            if ordered := self._run_models.ordered_backward:
                in_order = ordered.micro_batch(series)
        with in_order, super().accumulate(*models):
            yield

    def backward(self, loss: Tensor, **options: Any) -> None:
        if (models := self._run_models) is None:
            return super().backward(loss, **options)
        phases.enter("backward")
        if models.shared_scale:
            models.shared_scale.expect_gradients()
        if models.ordered_backward:
            return models.ordered_backward.backward(loss, models.trained_parameters(), **options)
        if engines := models.engines.strategies:
            trained = [strategy for strategy in engines if strategy.prepared in self._accumulating] or engines[:1]
            models.engines.backward(loss, trained, self.sync_gradients, **options)
        else:
            super().backward(loss, **options)
        if self.sync_gradients:
            models.average_unwrapped_gradients()

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        if (models := self._run_models) is None:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if owners := [s for s in models.engines.strategies if not set(s.parameters.values()).isdisjoint(parameters)]:
            return self._deepspeed_norm(owners, max_norm)
        if models.clipped_with_the_first and not set(parameters).isdisjoint(models.first.parameters.values()):
            parameters = list(dict.fromkeys(parameters + models.clipped_with_the_first))
        if models.shared_scale:
            models.shared_scale.unscale_owners_of(parameters)
        elif not models.first.sharded and not any(p.grad.is_sparse for p in parameters if p.grad is not None):
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        elif self.scaler is not None:
            self.unscale_gradients()
        return clip_any(parameters, max_norm, norm_type)

    def _deepspeed_norm(self, owners: list[DeepSpeed], max_norm: float) -> Tensor:
        """DeepSpeed has clipped already."""
        if (max_norm != self._clip or len(owners) > 1) and not self._has_warned_of_clipping:
            self._has_warned_of_clipping = True
            current_rules().refuse(
                "DeepSpeed clips each model by itself, to --clip, and this loop clips otherwise. Call clip_grad_norm_ "
                "for one model at a time, with `config.clip or math.inf`"
            )
        return torch.tensor([float(owner.engine.get_global_grad_norm() or 0) for owner in owners]).norm()
