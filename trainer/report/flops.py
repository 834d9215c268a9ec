"""How many operations a model does, and how many the device can do."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from trainer.devices import cpu_linear
from trainer.private.tensors import is_in_a_backward_pass, onednn_linear

# TFLOP/s in half precision, dense and summed in fp32, from the makers' data sheets. The first match counts.
_PEAKS = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H[12]00 NVL": 835,
    "G?H200|H100": 989,
    "A100|A800": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "A40": 150,
    "A10": 125,
    "RTX A6000": 155,
    "RTX 4090$": 165,
    "RTX 3090$": 71,
    "V100-SXM2": 125,
    "T4": 65,
    "MI300X": 1307,
}


def peak_rate(device_name: str, precision: str) -> float | None:
    """Operations a second, for a whole card that we know."""
    if precision not in ("bf16", "fp16") or "MIG" in device_name:
        return None
    return next(
        (1e12 * peak for card, peak in _PEAKS.items() if re.search(rf"\b({card})\b", device_name.rstrip(")"))), None
    )


@contextmanager
def counting_flops(model: nn.Module) -> Iterator[list[int]]:
    """Collects the forward and backward operations of each linear or convolution layer that runs inside."""
    counts: list[int] = []

    def count(layer: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if not torch.is_grad_enabled() or is_in_a_backward_pass():  # evaluated, or recomputed
            return
        # A subclass may take and return anything, as a router or a head with its loss does.
        if isinstance(layer, nn.Linear) and inputs and isinstance(inputs[0], Tensor):
            multiplications = inputs[0].numel() * layer.out_features
        elif isinstance(layer, nn.Linear) and isinstance(output, Tensor):
            multiplications = output.numel() * layer.in_features
        elif isinstance(output, Tensor):
            multiplications = output.numel() * layer.in_channels // layer.groups * math.prod(layer.kernel_size)
        else:
            return
        # Not `layer.weight`: reading a parametrised one computes it, which for a spectral norm changes the model.
        learns = any(parameter.requires_grad for parameter in layer.parameters())
        products = 1 + learns + any(getattr(x, "requires_grad", False) for x in inputs)
        counts.append(2 * multiplications * products)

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
    multiply: Any = onednn_linear if onednn else nn.functional.linear
    best, began = math.inf, time.perf_counter()
    for _ in range(12):
        start = time.perf_counter()
        float(multiply(matrix, matrix)[0, 0])
        best = min(best, time.perf_counter() - start)
        if time.perf_counter() - began > 0.5:
            break
    return 2 * size**3 / best
