"""What each process adds to a sum that gives the buffers of one process after all the micro-batches in turn.

A running mean is linear: a process that started at `old` holds `decay * old + own`, and those after it in the global
batch would have decayed its `own` further. Other buffers are taken from the main process. All norms are handled as one
flat tensor, so the number of kernels does not grow with the model.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.parallel.ranks import Ranks
from trainer.private.modules import BatchNorm

BufferRef = tuple[nn.Module, str]
_COUNTER = "num_batches_tracked"


class _Elements(NamedTuple):
    """One entry for each element of the flat floats, but for the last, which is of the flat counters."""

    is_statistic: Tensor
    counter: Tensor
    """Where its norm's count of batches stands in the flat counters."""
    kept: Tensor
    """One minus its norm's momentum."""
    is_plain_average: Tensor
    counts_batches: Tensor


class Shares:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._described: tuple[Any, _Elements] | None = None

    def of(self, sizes: list[dict[BufferRef, int]], before: list[Tensor], now: list[Tensor]) -> list[Tensor]:
        """Each argument, and the result, has the floats and then the counters."""
        is_main, (old, seen), (new, counts) = self._ranks.is_main, before, now
        floats = new if is_main else torch.zeros_like(new)
        if (elements := self._elements(sizes, new)) is None:
            return [floats, counts if is_main else torch.zeros_like(counts)]
        added = counts - seen
        seen, calls = seen[elements.counter], added[elements.counter]

        decay = elements.kept ** calls.to(new.dtype)
        running = (new if is_main else new - decay * old) * decay ** (self._ranks.size - 1 - self._ranks.rank)
        total = new * (seen + calls) - (0 if is_main else old * seen)
        moved = torch.where(elements.is_plain_average, total / (seen + calls * self._ranks.size).clamp(min=1), running)
        floats = torch.where(elements.is_statistic & (calls > 0), moved, floats)
        return [floats, counts if is_main else added * elements.counts_batches]

    def chained(
        self, sizes: list[dict[BufferRef, int]], before: list[Tensor], results: list[list[Tensor]]
    ) -> list[Tensor]:
        """The buffers after micro-batches in turn, from what each of them alone made of `before`."""
        old, first_counts = before
        if (elements := self._elements(sizes, old)) is None:
            return before
        seen = first_counts[elements.counter]
        running, total, counts = old, old * seen, first_counts
        for new, own_counts in results:
            calls = own_counts[elements.counter] - seen
            decay = elements.kept ** calls.to(new.dtype)
            running = decay * running + (new - decay * old)
            total = total + (new * (seen + calls) - old * seen)
            counts = counts + (own_counts - first_counts)
        moved = torch.where(elements.is_plain_average, total / counts[elements.counter].clamp(min=1), running)
        return [torch.where(elements.is_statistic & (counts[elements.counter] > seen), moved, old), counts]

    def _elements(self, sizes: list[dict[BufferRef, int]], like: Tensor) -> _Elements | None:
        """None if there is no norm."""
        momenta = {norm: norm.momentum for norm, name in sizes[1] if name == _COUNTER and _is_local_norm(norm)}
        if not momenta:
            return None
        if self._described is None or self._described[0] != (sizes, momenta):
            self._described = (sizes, momenta), _describe(sizes, momenta, like)
        return self._described[1]


def _is_local_norm(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm) and not isinstance(module, nn.SyncBatchNorm)


def _describe(sizes: list[dict[BufferRef, int]], momenta: dict[nn.Module, Any], like: Tensor) -> _Elements:
    floats, counters = sizes
    starts = dict(zip(counters, itertools.accumulate(counters.values(), initial=0), strict=False))
    owners = [module for module, _ in floats]

    def spread(values: list[Any], over: dict[BufferRef, int], dtype: torch.dtype) -> Tensor:
        repeats = torch.tensor(list(over.values()), dtype=torch.int64)
        return torch.tensor(values, dtype=dtype).repeat_interleave(repeats).to(like.device)

    return _Elements(
        is_statistic=spread([owner in momenta for owner in owners], floats, torch.bool),
        counter=spread([starts.get((owner, _COUNTER), 0) for owner in owners], floats, torch.int32),
        kept=spread([1 - (momenta.get(owner) or 0) for owner in owners], floats, like.dtype),
        is_plain_average=spread([momenta.get(owner) is None for owner in owners], floats, torch.bool),
        counts_batches=spread([owner in momenta for owner, _ in counters], counters, torch.bool),
    )
