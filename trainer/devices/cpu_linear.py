"""Linear layers through oneDNN, on the CPUs where that is faster. Nothing here runs on a GPU launch.

torch sends fp32 matrix products to MKL, which leaves AVX-512 unused on AMD processors; oneDNN, which torch also
ships, is twice as fast there. The choice depends on the processor and the shapes, never on a timing, so a rerun
makes the same one.
"""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.devices.cpu import cpu_features
from trainer.private.tensors import is_under_functorch, onednn_linear
from trainer.scoped import replaced

# Below this many multiplications, the cost of the call outweighs the gain.
_LEAST_PRODUCTS = 6_000_000


@cache
def is_faster() -> bool:
    if choice := os.environ.get("TRAINER_ONEDNN"):
        return choice == "1"
    processor = cpu_features()
    amd_with_avx512 = "AMD" in processor.get("cpu_name", "") and processor.get("avx512_f", False)
    return bool(amd_with_avx512 and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(x, weight, bias).detach()  # autograd lets nothing write to a view that is made here

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        if torch.is_grad_enabled():  # a gradient of the gradient is wanted, which only torch's own products have
            of_weight = rows.T @ x.reshape(len(rows), -1) if for_weight else None
            return grad @ weight if for_x else None, of_weight, rows.sum(0) if for_bias else None
        of_weight = weight_gradient(rows, x, weight) if for_weight else None
        return onednn_linear(grad, weight.T) if for_x else None, of_weight, rows.sum(0) if for_bias else None


def weight_gradient(rows: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """As that of a 1×1 convolution over channels-last pixels, which needs no transposed copy."""
    images = math.gcd(len(rows), 16)
    grad, x = (tensor.reshape(images, 1, len(rows) // images, -1).permute(0, 3, 1, 2) for tensor in (rows, x))
    one, zero, wanted = [1, 1], [0, 0], [False, True, False]
    found = torch.ops.aten.convolution_backward(
        grad, x, weight[:, :, None, None], None, one, zero, one, False, zero, 1, wanted
    )
    return found[1].view(weight.shape)


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    weight = layer.weight
    plain = type(input) is Tensor and type(weight) is nn.Parameter and input.dtype == weight.dtype == torch.float32
    if plain and input.numel() * layer.out_features >= _LEAST_PRODUCTS and not is_under_functorch():
        return _Linear.apply(input, weight, layer.bias)
    return F.linear(input, weight, layer.bias)


@contextmanager
def through_onednn(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in model.modules():
            # A narrow layer never reaches the least size, and would only pay for the test.
            if type(layer) is nn.Linear and "forward" not in vars(layer) and layer.weight.numel() >= 4096:
                stack.enter_context(replaced(layer, "forward", partial(_forward, layer)))
        yield
