"""On a GPU, LSTM and its kin go through cuDNN, which differs from the CPU's kernels in two ways."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import nn

from trainer.backends.private import replaced


@contextmanager
def as_on_a_cpu(model: nn.Module, device: torch.device, precision: str) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in model.modules() if device.type != "cpu" else ():
            if isinstance(layer, nn.RNNBase):
                forward = partial(_forward, layer, layer.forward, precision == "bf16")
                stack.enter_context(replaced(layer, "forward", forward))
        yield


def _forward(layer: nn.RNNBase, usual: Callable[..., Any], is_bf16: bool, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        if is_bf16:  # under autocast cuDNN would take fp16, which underflows with no loss scale
            weight = next(layer.parameters())
            args, kwargs = recursively_apply(
                lambda t: t.to(weight.dtype) if t.is_floating_point() else t, (args, kwargs)
            )
            stack.enter_context(torch.autocast(weight.device.type, enabled=False))
        if torch.is_grad_enabled() and not layer.training:  # it has no backward pass in eval mode
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        return usual(*args, **kwargs)
