"""How many operations a model does, and how many the device can do."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from trainer.backends import cpu_linear


@contextmanager
def counting_flops(model: nn.Module) -> Iterator[list[int]]:
    """Collects the forward and backward operations of each linear or convolution layer that runs inside."""
    counts: list[int] = []

    def count(layer: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        if not torch.is_grad_enabled() or torch._C._current_graph_task_id() != -1:  # evaluated, or recomputed
            return
        linear = isinstance(layer, nn.Linear)
        fan_in = layer.in_features if linear else layer.in_channels // layer.groups * math.prod(layer.kernel_size)
        # Not `layer.weight`: reading a parametrised one computes it, which for a spectral norm changes the model.
        learns = any(parameter.requires_grad for parameter in layer.parameters())
        products = 1 + learns + any(getattr(x, "requires_grad", False) for x in inputs)
        counts.append(2 * fan_in * output.numel() * products)

    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    hooks = [layer.register_forward_hook(count) for layer in model.modules() if isinstance(layer, kinds)]
    try:
        yield counts
    finally:
        for hook in hooks:
            hook.remove()


@cache
def matmul_rate(device: torch.device, precision: str) -> float:
    """Operations a second in the best of a few square matrix products."""
    if device.type == "cpu":
        return _rate_at(768, device, precision)
    # Only a large product keeps a GPU busy, and a slow device would take seconds over it.
    small = _rate_at(512, device, precision)
    return _rate_at(4096, device, precision) if small > 3e11 else small


def _rate_at(size: int, device: torch.device, precision: str) -> float:
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)
    matrix = torch.linspace(-1, 1, size, device=device, dtype=dtype).repeat(size, 1)
    onednn = device.type == "cpu" and dtype == torch.float32 and cpu_linear.is_faster()
    multiply: Any = cpu_linear.product if onednn else nn.functional.linear
    best, began = math.inf, time.perf_counter()
    for _ in range(12):
        start = time.perf_counter()
        float(multiply(matrix, matrix)[0, 0])
        best = min(best, time.perf_counter() - start)
        if time.perf_counter() - began > 0.5:
            break
    return 2 * size**3 / best
