"""Clipping and AdamW's step without the general case's Python, which on a CPU is a fifth of a small model's step.

Both run the kernels that Accelerate and torch would, so the results are the same to the bit. Whatever is not the plain
case goes the usual way. Nothing here runs on a GPU launch.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from trainer.private.tensors import replaced, step_hooks

# The last part of `Accelerator.clip_grad_norm_`.
_CLIP = "_clip_grad_norm_dtensor_aware"
_ONE = torch.ones((), dtype=torch.float32)


class OwnHook:
    """The base of a step hook that has nothing to do for the run's own optimizers."""


@contextmanager
def shortened(accelerator: Accelerator, optimizers: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        if usual_clip := getattr(accelerator, _CLIP, None):
            stack.enter_context(replaced(accelerator, _CLIP, partial(_clip, usual_clip)))
        for optimizer in optimizers:
            # A scheduler puts its own `step` on the optimizer.
            if type(optimizer) is torch.optim.AdamW and "step" not in vars(optimizer):
                stack.enter_context(replaced(optimizer, "step", MethodType(_step, optimizer)))
                stack.enter_context(replaced(optimizer, "zero_grad", MethodType(_zero_grad, optimizer)))
        yield


def _clip(usual: Callable[..., Any], parameters: list[Tensor], max_norm: float, norm_type: float = 2) -> Any:
    grads = [grad for parameter in parameters if (grad := parameter.grad) is not None]
    if norm_type != 2 or not grads or not all(map(_is_plain, grads)):
        return usual(parameters, max_norm, norm_type)
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
    if max_norm != math.inf and not float(factor := max_norm / (norm + 1e-6)) >= 1:
        torch._foreach_mul_(grads, factor)
    return norm


def _is_plain(grad: Tensor) -> bool:
    return type(grad) is Tensor and grad.dtype is torch.float32 and not (grad.is_sparse or grad.requires_grad)


def _step(optimizer: Any, closure: Any = None) -> Any:
    hooked = not all(isinstance(hook, OwnHook) for hook in step_hooks(optimizer))
    work = None if closure or hooked else _gather(optimizer)
    if work is None:
        return torch.optim.AdamW.step(optimizer, closure)
    if getattr(optimizer, "found_inf", None):
        return None
    with torch.no_grad():
        for group, (parameters, grads, means, squares, steps) in work:
            torch._foreach_add_(steps, _ONE, alpha=1)
            (beta1, beta2), settings = group["betas"], {k: group[k] for k in ("lr", "weight_decay", "eps", "maximize")}
            torch._fused_adamw_(
                parameters, grads, means, squares, [], steps, amsgrad=False, beta1=beta1, beta2=beta2, **settings
            )
    return None


def _zero_grad(optimizer: Any, set_to_none: bool = True) -> None:
    if not set_to_none:
        return torch.optim.AdamW.zero_grad(optimizer, set_to_none)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def _gather(optimizer: Any) -> list[tuple[dict[str, Any], Any]] | None:
    """Each group's tensors, by kind. None if a parameter has no state yet, or anything else is unusual."""
    work, states = [], optimizer.state
    for group in optimizer.param_groups:
        if not group["fused"] or group["amsgrad"]:
            return None
        rows = []
        for parameter in group["params"]:
            if (grad := parameter.grad) is not None:
                if not (state := states.get(parameter)) or not _is_plain(grad):
                    return None
                rows.append((parameter, grad, state["exp_avg"], state["exp_avg_sq"], state["step"]))
        if rows:
            work.append((group, tuple(zip(*rows, strict=True))))
    return work
