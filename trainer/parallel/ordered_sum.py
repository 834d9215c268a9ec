"""--same-bits: gradients are added in an order that depends on the micro-batches' numbers alone.

The micro-batches of a global batch are halved again and again, and each stretch is the sum of its two halves. A process
holds consecutive micro-batches, so it adds the stretches that lie within them by itself. Each process then finishes the
sum for one slice of the weights. Where the processes are a power of two, that is the traffic of DDP's all-reduce.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.parallel.ranks import Ranks
from trainer.private.tensors import foreach_add_, foreach_copy_

T = TypeVar("T")
# In elements. A GPU's kernels add in another order for a tensor that is not aligned.
_ALIGNMENT = 128
Gradients = dict[Tensor, Tensor]
"""By parameter. One that was not used has no entry."""


class Stretch(NamedTuple):
    start: int
    stop: int

    def halves(self) -> tuple["Stretch", "Stretch"]:
        middle = (self.start + self.stop) // 2
        return Stretch(self.start, middle), Stretch(middle, self.stop)


@cache
def largest_within(whole: Stretch, held: Stretch) -> tuple[Stretch, ...]:
    """The fewest stretches that cover `held`, in order."""
    if held.start <= whole.start and whole.stop <= held.stop:
        return (whole,)
    if held.stop <= whole.start or whole.stop <= held.start:
        return ()
    return tuple(stretch for half in whole.halves() for stretch in largest_within(half, held))


class OrderedSum:
    """Of one gradient for each micro-batch of a global batch. It holds about log2(accumulation) partial sums."""

    def __init__(self, accumulation: int, ranks: Ranks) -> None:
        self._ranks, self._whole = ranks, Stretch(0, accumulation * ranks.size)
        self._held = [Stretch(rank * accumulation, (rank + 1) * accumulation) for rank in range(ranks.size)]
        self._first = self._next = self._held[ranks.rank].start
        self._partial: dict[Stretch, Gradients] = {}

    def add(self, gradients: Gradients) -> None:
        """Those of this process's next micro-batch, which it may overwrite."""
        self._partial[Stretch(self._next, self._next + 1)] = gradients
        self._next += 1
        done = largest_within(self._whole, Stretch(self._first, self._next))
        self._partial = {stretch: _joined(stretch, self._partial, _add_gradients) for stretch in done}

    @property
    def is_complete(self) -> bool:
        return self._next == self._held[self._ranks.rank].stop

    def total(self, parameters: list[Tensor]) -> Gradients:
        """Every process calls this, with the same parameters."""
        partial, self._partial = list(self._partial.values()), {}
        if self._ranks.size == 1:
            return partial[0]
        users = self._ranks.sum(*(any(parameter in part for part in partial) for parameter in parameters))
        used = list(itertools.compress(parameters, users))
        total: Gradients = {}
        for dtype in dict.fromkeys(parameter.dtype for parameter in used):
            total |= self._exchanged([parameter for parameter in used if parameter.dtype == dtype], partial)
        return total

    def _exchanged(self, parameters: list[Tensor], partial: list[Gradients]) -> Gradients:
        processes, like = self._ranks.size, parameters[0]
        width = -(-sum(map(_room, parameters)) // processes)
        # Adding -0 changes no bit, so it stands for an unused parameter. Adding 0 would change a -0.
        flat = torch.full((len(partial), processes, width), -0.0, dtype=like.dtype, device=like.device)
        for row, gradients in zip(flat, partial, strict=True):
            views = {parameter: view for parameter, view in _views(row, parameters) if parameter in gradients}
            if views:
                foreach_copy_(list(views.values()), [gradients.pop(parameter) for parameter in views])
        stretches = [largest_within(self._whole, held) for held in self._held]
        counts = [len(own) for own in stretches]
        slices = flat.new_empty(sum(counts), width)
        dist.all_to_all_single(slices, flat.transpose(0, 1).reshape(-1, width), counts, [len(partial)] * processes)
        mine = _joined(self._whole, dict(zip(itertools.chain(*stretches), slices, strict=True)), Tensor.add_)
        whole = flat[0] if len(partial) == 1 else torch.empty_like(flat[0])
        dist.all_gather(list(whole), mine)
        return dict(_views(whole, parameters))


def _joined(stretch: Stretch, known: dict[Stretch, T], add: Callable[[T, T], T]) -> T:
    if stretch in known:
        return known[stretch]
    return add(*(_joined(half, known, add) for half in stretch.halves()))


def _add_gradients(left: Gradients, right: Gradients) -> Gradients:
    if both := [parameter for parameter in left if parameter in right]:
        foreach_add_([left[parameter] for parameter in both], [right[parameter] for parameter in both])
    return right | left


def _room(parameter: Tensor) -> int:
    return -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT


def _views(flat: Tensor, parameters: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """With the strides that autograd gives a gradient, since the order in which a norm adds depends on them."""
    start = flat.storage_offset()
    for parameter in parameters:
        strides = parameter.stride() if parameter.is_contiguous() else torch.empty_like(parameter).stride()
        yield parameter, flat.as_strided(parameter.shape, strides, start)
        start += _room(parameter)
