"""The host's copy of the state, from which a checkpoint is written while training goes on."""

import torch
from torch import Tensor

from trainer.devices.device import pins_memory

_ALIGNMENT, _LEAST_FILL = 64, 0.95


class Staging:
    """Its buffers are kept between saves."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def make_room(self, state: dict[str, Tensor]) -> None:
        kept = self.tensors
        fitting = {
            name
            for name, t in state.items()
            if name in kept and (t.shape, t.dtype) == (kept[name].shape, kept[name].dtype)
        }
        missing = {name: tensor for name, tensor in state.items() if name not in fitting}
        pinned = _pinned_like({name: t for name, t in missing.items() if pins_memory(t.device)})
        plain = {name: torch.empty(t.shape, dtype=t.dtype) for name, t in missing.items() if name not in pinned}
        buffers = kept | pinned | plain
        self.tensors = {name: buffers[name] for name in state}

    def copy(self, state: dict[str, Tensor]) -> None:
        self.make_room(state)
        for name, tensor in state.items():
            self.tensors[name].copy_(tensor, non_blocking=pins_memory(tensor.device))
        for device in {tensor.device for tensor in state.values() if pins_memory(tensor.device)}:
            torch.accelerator.synchronize(device)


def _pinned_like(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Pinned memory comes in powers of two, so one block a tensor could take twice their size. Here they share blocks.

    A tensor that fills no block with the smaller ones is left out. It is copied more slowly, and nothing is wasted.
    """
    sizes = {name: -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for name, tensor in state.items() if tensor.nbytes}
    waiting, buffers = sorted(sizes, key=sizes.__getitem__, reverse=True), {}
    while waiting:
        room = 1 << (int(sum(sizes[name] for name in waiting) / _LEAST_FILL).bit_length() - 1)
        starts, used = {}, 0
        for name in waiting:
            if used + sizes[name] <= room:
                starts[name], used = used, used + sizes[name]
        if used < _LEAST_FILL * room:
            del waiting[0]
            continue
        block = torch.empty(room, dtype=torch.uint8, pin_memory=True)
        for name, start in starts.items():
            like = state[name]
            buffers[name] = block[start : start + like.nbytes].view(like.dtype).view(like.shape)
        waiting = [name for name in waiting if name not in starts]
    return buffers
