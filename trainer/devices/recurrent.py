"""LSTM and its kin go through cuDNN or oneDNN as a whole, and those have rules that no other layer has."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import nn

from trainer.scoped import replaced


@contextmanager
def adapted(model: nn.Module, device: torch.device, precision: str) -> Iterator[None]:
    # Under autocast cuDNN takes fp16 even for bf16, with no loss scale. oneDNN fails on a type that the CPU lacks.
    leaves_autocast = precision == "bf16" or (precision == "fp16" and device.type == "cpu")
    with ExitStack() as stack:
        for layer in model.modules() if leaves_autocast or device.type != "cpu" else ():
            if isinstance(layer, nn.RNNBase):
                stack.enter_context(
                    replaced(layer, "forward", partial(_forward, layer, layer.forward, leaves_autocast))
                )
        yield


def _forward(layer: nn.RNNBase, usual: Callable[..., Any], in_own_type: bool, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        if in_own_type:
            weight = next(layer.parameters())
            args, kwargs = recursively_apply(
                lambda t: t.to(weight.dtype) if t.is_floating_point() else t, (args, kwargs)
            )
            stack.enter_context(torch.autocast(weight.device.type, enabled=False))
        if torch.is_grad_enabled() and not layer.training:  # cuDNN has no backward pass in eval mode
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        return usual(*args, **kwargs)
