"""--quantize nf4: the frozen linear layers and experts of the blocks in 4 bits, with bitsandbytes' kernels.

The packed weights are no parameters, unlike those of bitsandbytes' own layer. So no launch casts, broadcasts or saves
them, and evaluation cannot repack them. The price is that every process holds all of them.
"""

import math
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer import InputError
from trainer.recipes.finetune.experts import stacked_weights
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


def quantize(model: nn.Module, left_whole: Collection[nn.Module], with_experts: bool) -> int:
    """Returns how many weights it has packed."""
    blocks = [module for block in repeated_blocks(model) or [model] for module in block.modules()]
    ends = [getattr(model, "get_output_embeddings", lambda: None)()]
    inside: list[Any] = [module for module in dict.fromkeys(blocks) if module not in left_whole and module not in ends]
    layers = [module for module in inside if _is_plain_linear(module) and not module.weight.requires_grad]
    stacked = [(module, name) for _, module, name in stacked_weights(model) if with_experts and module in inside]
    if not layers and not stacked:
        raise InputError("--quantize found no frozen linear layer in the model's blocks. Drop the flag")
    with outside_dispatch_modes():
        for layer in layers:
            layer.packed = _taken_out(layer, "weight", is_transposed=type(layer) is not nn.Linear)
            layer.forward = partial(_forward, layer)
        for module, name in stacked:
            vars(module).setdefault("packed_weights", {})[name] = _taken_out(module, name, is_transposed=False)
    return sum(math.prod(packed.shape) for module in inside for packed in _packed_in(module).values())


def _is_plain_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"  # GPT-2's, whose weight is transposed


def _taken_out(module: nn.Module, name: str, is_transposed: bool) -> Packed:
    packed = Packed(deferred.real(getattr(module, name)).detach(), is_transposed)
    delattr(module, name)
    setattr(module, name, torch.empty(0, dtype=packed.dtype))  # some models ask it for their dtype
    return packed


def _packed_in(module: nn.Module) -> dict[str, Packed]:
    own = vars(module)
    return {"weight": own["packed"]} if isinstance(own.get("packed"), Packed) else own.get("packed_weights", {})


def dequantize(model: nn.Module) -> None:
    for module in model.modules():
        for name, packed in (own := _packed_in(module)).items():
            delattr(module, name)
            weight = deferred.tensor_of(Stored(packed.shape, packed.dtype, packed.read))
            setattr(module, name, nn.Parameter(weight, requires_grad=False))
        for name in ("forward", "packed", "packed_weights") if own else ():
            vars(module).pop(name, None)
