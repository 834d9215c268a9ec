"""A mixture's experts, whose matrices lie stacked in one parameter, where no linear layer stands for them."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.recipes.kit import replaced


def stacked_weights(model: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Each one's name in the model, its module, and its name there."""
    for path, module in model.named_modules():
        if "expert" in type(module).__name__.lower():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.ndim == 3:
                    yield f"{path}.{name}", module, name


def routers(model: nn.Module) -> set[nn.Module]:
    """With what is inside them. `transformers` takes a router's logits from its own output, before any adapter's."""
    mixtures = (own for own in model.modules() if any("expert" in type(m).__name__.lower() for m in own.children()))
    found = (child for own in mixtures for name, child in own.named_children() if name in ("gate", "router"))
    return {module for router in found for module in router.modules()}


def wrappers_of(module: Any) -> list[Any]:
    """peft puts one around the other, for each parameter that has an adapter."""
    return [module, *wrappers_of(module.base_layer)] if hasattr(module, "parameter_name") else []


def run_leanly(model: nn.Module) -> None:
    """The unpacked and adapted weights of one layer exist at a time, since the backward pass makes them again."""
    inner = {wrapper.base_layer for module in model.modules() for wrapper in wrappers_of(module)}
    for module in model.modules():
        is_stacked = any(getattr(wrapper, "num_experts", 1) > 1 for wrapper in wrappers_of(module))
        if module not in inner and (is_stacked or "packed_weights" in vars(module)):
            module.forward = partial(_recomputed, module)


def run_as_usual(model: nn.Module) -> None:
    for module in model.modules():
        if getattr(vars(module).get("forward"), "func", None) is _recomputed:
            del module.forward


@torch.compiler.disable
def _recomputed(module: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return _forward(module, *args, **kwargs)
    return checkpoint(partial(_forward, module), *args, use_reentrant=False, **kwargs)


def _forward(module: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    wrappers = wrappers_of(module)
    experts = wrappers[-1].base_layer if wrappers else module
    with ExitStack() as stack:
        for name, packed in vars(experts).get("packed_weights", {}).items():
            stack.enter_context(replaced(experts, name, packed.unpacked(hidden)))
        for wrapper in wrappers:
            weight = getattr(experts, wrapper.parameter_name) + wrapper.get_delta_weight("default")
            stack.enter_context(replaced(experts, wrapper.parameter_name, weight))
        return (experts if wrappers else partial(type(experts).forward, experts))(hidden, *args, **kwargs)
