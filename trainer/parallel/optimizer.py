"""The wrappers that `accelerator.prepare` puts around optimizers, and what is asked of the optimizer inside."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper
from torch import Tensor

from trainer.errors import InputError
from trainer.parallel.deepspeed_plugin import FIXED_AT_THE_START
from trainer.parallel.piece import Piece


class PreparedOptimizer(AcceleratedOptimizer):
    """In each step Accelerate's own searches the installed packages and inspects a signature. This one does not."""

    on_new_group: Callable[[dict[str, Any]], None] | None = None
    """Set while a run saves this optimizer. It adds the group."""

    def step(self, closure: Any = None) -> None:
        if self.scaler is not None:
            super().step(closure)
        elif self.gradient_state.sync_gradients:
            self.optimizer.step(closure)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if set_to_none is not None:
            super().zero_grad(set_to_none)
        elif self.gradient_state.sync_gradients:
            self.optimizer.zero_grad()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        (self.on_new_group or self.optimizer.add_param_group)(param_group)


class PreparedZeroOptimizer(DeepSpeedOptimizerWrapper):
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise InputError(f"a parameter group was added during the run. {FIXED_AT_THE_START}")


def plain_optimizer(optimizer: Any) -> Any:
    """torch's optimizer, inside the wrappers of Accelerate and DeepSpeed."""
    if isinstance(optimizer, DeepSpeedOptimizerWrapper):
        return optimizer.optimizer.optimizer
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def parts_of(optimizer: Any) -> list[Any]:
    """Of one that combines several, as the default one may."""
    return list(parts.values()) if isinstance(parts := getattr(optimizer, "parts", None), dict) else [optimizer]


def is_shaped_like(value: Any, parameter: Tensor) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape == parameter.shape and not value.is_sparse


def follow_replacements(optimizer: Any) -> None:
    """FSDP replaces a model's parameters with their shards, and deferred ones are replaced too."""
    for group in optimizer.param_groups:
        group["params"][:] = [getattr(parameter, "replaced_by", parameter) for parameter in group["params"]]
    for old in [key for key in optimizer.state if hasattr(key, "replaced_by")]:  # Adagrad makes its state at once
        state = optimizer.state[old.replaced_by] = optimizer.state.pop(old)
        for key, value in state.items():
            if is_shaped_like(value, old):
                state[key] = torch.zeros_like(old.replaced_by, dtype=value.dtype)
                Piece.of(state[key]).fill_from(value)


def skips_bad_steps(optimizer: Any, device: torch.device) -> bool:
    """Whether the optimizer's kernel leaves all as it is when its `found_inf` is set, so the host need not look.

    Fused SGD is left out: if it skips its first step, it goes on with a momentum that was never initialised.
    """
    if (parts := parts_of(optimizer)) != [optimizer]:
        return all(skips_bad_steps(part, device) for part in parts)
    if getattr(optimizer, "obeys_found_inf", False):
        return True
    kind: Any = type(optimizer)
    is_fused_adam = kind in (torch.optim.Adam, torch.optim.AdamW) and all(g["fused"] for g in optimizer.param_groups)
    return is_fused_adam and _obeys_found_inf(kind, device)


@cache
def _obeys_found_inf(kind: Any, device: torch.device) -> bool:
    """Tried once, since MPS in torch 2.11 takes the flag and ignores it."""
    weight = torch.ones(1, device=device)
    weight.grad = torch.ones_like(weight)
    trial = kind([weight], lr=0.5, fused=True)
    trial.found_inf = torch.ones((), device=device)
    trial.step()
    return bool(weight == 1)
