"""The position embeddings of vision transformers, for another size of image than they were trained at."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer import InputError


@torch.no_grad()
def for_size(model: Any, size: int) -> Any:
    """Resized once and for all, since a stock `pipeline` cannot ask for it at each call."""
    settings = getattr(model.config, "vision_config", model.config)
    if getattr(settings, "image_size", size) == size or _takes(model, size):
        return model
    settings.image_size, weights = size, model.state_dict()
    resized = type(model)(model.config).eval()
    for name, own in resized.state_dict().items():
        owner: Any = (
            model.get_submodule(name.partition(".position_embedding")[0]) if ".position_embedding" in name else None
        )
        if own.shape != weights[name].shape and hasattr(owner, "interpolate_pos_encoding"):
            weights[name] = owner.interpolate_pos_encoding(own.view(1, *own.shape[-2:]), size, size).view(own.shape)
    with suppress(RuntimeError):  # another shape is left
        resized.load_state_dict(weights)
        if _takes(resized, size):
            return resized
    raise InputError(f"{model.name_or_path} cannot take images of --size {size}. Drop the flag, or give another size")


def _takes(model: nn.Module, size: int) -> bool:
    with suppress(ValueError, RuntimeError):
        return model(torch.zeros(1, 3, size, size)) is not None
    return False


def resize_positions_deterministically(model: nn.Module) -> None:
    """Some resize them bicubically in each pass, which has no deterministic gradient on CUDA."""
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
