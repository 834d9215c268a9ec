"""Vision transformers resize their position embeddings bicubically, which has no deterministic gradient on CUDA."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def resize_positions_deterministically(model: nn.Module) -> None:
    for module in model.modules():
        if callable(usual := getattr(module, "interpolate_pos_encoding", None)):
            vars(module)["interpolate_pos_encoding"] = partial(_resized, usual)


def _resized(usual: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if not torch.are_deterministic_algorithms_enabled():
        return usual(*args, **kwargs)
    with _AsMatrixProducts():
        return usual(*args, **kwargs)


class _AsMatrixProducts(TorchFunctionMode):
    """Resizing is linear and treats rows and columns apart. Resizing an identity matrix gives the matrix of each."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if func is not F.interpolate or args[0].is_cpu or options.get("mode") != "bicubic" or not options.get("size"):
            return func(*args, **options)
        (grid,), size = args, options.pop("size")

        def matrix(before: int, after: int) -> Tensor:
            identity = torch.eye(before, device=grid.device, dtype=grid.dtype)
            return F.interpolate(identity[None, None], size=(after, before), **options)[0, 0]

        with torch.autocast(grid.device.type, enabled=False):
            return matrix(grid.shape[2], size[0]) @ grid @ matrix(grid.shape[3], size[1]).T
