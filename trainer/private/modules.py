"""The inside of torch's and transformers' modules."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import batchnorm

# The norms have no public base, and users' own subclass these.
BatchNorm = batchnorm._BatchNorm
Norm = batchnorm._NormBase


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table. `named_buffers` is slower, and leaves out those that are None."""
    return module._buffers


def saved_buffer_names(module: nn.Module) -> list[str]:
    """Its own persistent ones. Only a state dict would tell them otherwise, and that runs hooks."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def module_holding(tensors: list[Tensor]) -> nn.Module:
    """`register_parameter` refuses a plain tensor, which an optimizer may train all the same."""
    holder = nn.Module()
    holder._parameters.update({str(number): tensor for number, tensor in enumerate(tensors)})  # type: ignore[misc]
    return holder


def allocate_meta_parameters(model: nn.Module, device: torch.device) -> None:
    """`to_empty` would also wipe the tensors that have values."""
    model._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)


def attention_of(model: Any) -> str:
    """transformers has a public setter for the implementation, and no getter."""
    return str(model.config._attn_implementation)
