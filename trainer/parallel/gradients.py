"""Clipping, averaging and fp16's loss scale, for the cases that Accelerate's own get wrong."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.parallel.ranks import Ranks
from trainer.private.tensors import foreach_mul_


def gradients_of(optimizer: Any) -> list[Tensor]:
    return [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def total_norm(gradients: list[Tensor], norm_type: float = 2) -> Tensor:
    """Of plain, sparse and sharded gradients together."""
    sharded = [gradient for gradient in gradients if hasattr(gradient, "full_tensor")]
    whole = [g.coalesce().values() if g.is_sparse else g for g in gradients if not hasattr(g, "full_tensor")]
    norms = [nn.utils.get_total_norm(whole, norm_type)] if whole or not sharded else []
    if sharded:
        own: Any = nn.utils.get_total_norm(sharded, norm_type)
        norms.append(own.full_tensor().to(own.device_mesh.device_type))  # offloaded ones are on the host
    return torch.linalg.vector_norm(torch.stack(norms), norm_type)


def scale(gradients: list[Tensor], factor: Tensor | float) -> None:
    with torch.no_grad():
        local = [g.to_local() if hasattr(g, "to_local") else g for g in gradients if not g.is_sparse]
        for device in {gradient.device for gradient in local}:
            own_factor: Any = factor.to(device) if isinstance(factor, Tensor) else factor
            foreach_mul_([gradient for gradient in local if gradient.device == device], own_factor)
        for gradient in gradients:
            if gradient.is_sparse:
                gradient.mul_(factor)


def clip_any(parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
    """Accelerate's clipping raises for a sparse gradient, and under FSDP for any model but the first."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = total_norm(gradients, norm_type)
    if max_norm != math.inf:
        scale(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))
    return norm


def average_over_processes(parameters: list[Tensor], ranks: Ranks) -> None:
    """What DDP does, for the few parameters that were never prepared, such as a learnt temperature."""
    users = ranks.sum(*(parameter.grad is not None for parameter in parameters))
    for parameter, used in zip(parameters, users, strict=True):
        if used:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(parameter.grad.div_(ranks.size))


class SharedScale:
    """One loss scale for several optimizers, updated once a step.

    Accelerate unscales every optimizer at each clipping and updates the scale in each one's step, so a second
    optimizer would be unscaled twice, or not at all.
    """

    def __init__(self, scaler: Any, optimizers: list[Any], device: torch.device) -> None:
        self._scaler, self._optimizers = scaler, optimizers
        self._unscaled: set[Any] = set()
        self._judged: set[Any] = set()
        # The scaler learns of an overflow only from an optimizer's gradients.
        self._witness = torch.optim.SGD([torch.zeros((), device=device, requires_grad=True)])
        for optimizer in optimizers:
            if hasattr(optimizer, "scaler"):
                optimizer.scaler = None

    def expect_gradients(self) -> None:
        self._unscaled -= self._judged
        self._judged.clear()

    def unscale_owners_of(self, parameters: list[Tensor]) -> None:
        given = set(parameters)
        self._unscale(o for o in self._optimizers if any(given & set(group["params"]) for group in o.param_groups))

    def unscale_for_the_guard(self, optimizers: list[Any]) -> None:
        self._unscale(optimizers)
        self._judged.update(optimizers)

    def _unscale(self, optimizers: Iterable[Any]) -> None:
        for optimizer in optimizers:
            if optimizer not in self._unscaled:
                self._unscaled.add(optimizer)
                scale(gradients_of(optimizer), 1 / self._scaler.get_scale())

    def update(self, overflowed: bool) -> None:
        (witness,) = self._witness.param_groups[0]["params"]
        witness.grad = torch.full_like(witness, math.inf if overflowed else 0)
        self._scaler.unscale_(self._witness)
        self._scaler.update()
        self._unscaled.clear()
