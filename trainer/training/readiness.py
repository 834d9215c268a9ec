"""Puts a user's models into the state in which they learn, which is not the one that `from_pretrained` leaves."""

from contextlib import nullcontext

import torch
from torch import nn

from trainer.lazy import deferred
from trainer.lazy.deferred_models import is_deferred
from trainer.messages import say
from trainer.private.modules import Norm

_HALVES = (torch.bfloat16, torch.float16)


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def set_train_mode(module: nn.Module, is_root: bool = True) -> None:
    """A part in eval mode stays so if it is frozen or a single layer, since then the user has meant it."""
    if module.training:
        for child in module.children():
            set_train_mode(child, is_root=False)
    elif is_root or (_is_trained(module) and next(module.children(), None) is not None):
        norms = [norm for norm in module.modules() if isinstance(norm, Norm) and norm.affine and not _is_trained(norm)]
        resting = [norm for norm in norms if not norm.training]
        module.train()
        for norm in resting:
            norm.eval()


def keep_in_fp32(model: nn.Module, has_autocast: bool) -> None:
    """A fine-tune's updates are below bf16's resolution. Only under autocast can the frozen rest stay as it is."""
    if not (halves := {p.dtype for p in model.parameters() if p.requires_grad and p.dtype in _HALVES}):
        return
    with deferred.new_tensors() if is_deferred(model) else nullcontext():
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.dtype in _HALVES and (tensor.requires_grad or not has_autocast):
                tensor.data = tensor.data.float()
    was = str(halves.pop()).removeprefix("torch.")
    say(f"the trained weights of {type(model).__name__} came in {was}, and are kept in float32")
