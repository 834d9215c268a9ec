"""Keeps gradients inside the buffers in which DDP averages them, which saves 4 bytes a parameter.

DDP's own `gradient_as_bucket_view` does that for the last micro-batch only: those before it would add up in tensors of
their own. Each step then overwrites the last one's gradients, so this is for a loop that holds on to none.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainer.parallel.blocks import sparse_layers
from trainer.scoped import replaced


class GradientBuckets:
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._hooks: list[Any] = []

    @contextmanager
    def taking(self, model: nn.Module) -> Iterator[None]:
        """Wrap the model in DDP inside this block."""
        accelerator, sparse = self._accelerator, {layer.weight for layer in sparse_layers(model).values()}
        parameters = [
            parameter for parameter in model.parameters() if parameter.requires_grad and parameter not in sparse
        ]
        # DDP swaps a gradient that it finds for a view of its bucket. It has no other way to show those views.
        for parameter in parameters if accelerator.gradient_accumulation_steps > 1 else ():
            parameter.grad = torch.zeros_like(parameter)
        with replaced(accelerator.ddp_handler, "gradient_as_bucket_view", True):
            yield
        for parameter in parameters:
            if (view := parameter.grad) is not None:
                parameter.grad = None
                self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(_move_into, view)))

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _move_into(view: Tensor, parameter: Tensor) -> None:
    if parameter.grad is not None and parameter.grad is not view:
        parameter.grad = view.copy_(parameter.grad)
