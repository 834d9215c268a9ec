"""--quantize nf4: the frozen linear layers of the blocks in 4 bits, with bitsandbytes' kernels.

The packed weights are no parameters, unlike those of bitsandbytes' own layer. So no launch casts, broadcasts or saves
them, and evaluation cannot repack them. The price is that every process holds all of them.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer import InputError
from trainer.recipes.kit import Stored, deferred, hub_kernels, outside_dispatch_modes, repeated_blocks, require


class Packed:
    """One weight. The numbers are those of `BitsAndBytesConfig` with NF4 and double quantization."""

    def __init__(self, weight: Tensor, is_transposed: bool) -> None:
        self.shape, self.dtype, self.is_transposed = tuple(weight.shape), weight.dtype, is_transposed
        weight = weight.T.contiguous() if is_transposed else weight
        self._codes, self._state = _kernels().quantize_4bit(weight, compress_statistics=True, quant_type="nf4")

    def unpacked(self, like: Tensor) -> Tensor:
        """(outputs, inputs), on that tensor's device and in its dtype."""
        if self._codes.device != like.device:
            self._codes = self._codes.to(like.device)
            self._state.to(like.device)
        return _kernels().dequantize_4bit(self._codes, self._state).to(like.dtype)

    def read(self, start: int, stop: int) -> Iterator[Tensor]:
        with outside_dispatch_modes():
            weight = self.unpacked(torch.empty(0, dtype=self.dtype))
        return Stored.of(weight.T if self.is_transposed else weight).read(start, stop)


def _kernels() -> Any:
    hub_kernels.import_bitsandbytes()
    return require("bitsandbytes.functional", "quantize", "--quantize")


class _Product(torch.autograd.Function):
    """The backward pass unpacks the weight again, so only one is ever held in full."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Packed) -> Tensor:
        ctx.packed = packed
        return F.linear(x, packed.unpacked(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.packed.unpacked(grad), None


@torch.compiler.disable
def _forward(layer: Any, x: Tensor) -> Tensor:
    product = _Product.apply(x, layer.packed)
    return product if layer.bias is None else product + layer.bias.to(product.dtype)


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"  # GPT-2's, whose weight is transposed


def quantize(model: nn.Module) -> None:
    inside: list[Any] = [module for block in repeated_blocks(model) or [model] for module in block.modules()]
    ends = [getattr(model, "get_output_embeddings", lambda: None)()]
    layers = [m for m in dict.fromkeys(inside) if is_linear(m) and not m.weight.requires_grad and m not in ends]
    if not layers:
        raise InputError("--quantize found no frozen linear layer in the model's blocks. Drop the flag")
    with outside_dispatch_modes():
        for layer in layers:
            layer.packed = Packed(deferred.real(layer.weight).detach(), is_transposed=type(layer) is not nn.Linear)
            del layer.weight
            layer.weight = torch.empty(0, dtype=layer.packed.dtype)  # some models ask it for their dtype
            layer.forward = partial(_forward, layer)


def dequantize(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(packed := getattr(layer, "packed", None), Packed):
            del layer.forward, layer.packed, layer.weight
            layer.weight = nn.Parameter(deferred.tensor_of(Stored(packed.shape, packed.dtype, packed.read)), False)
