"""--same-bits: every micro-batch starts from the same statistics, and their effects are chained in order."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.errors import InputError, listing
from trainer.parallel.buffers import Buffers, flatten, unflatten
from trainer.parallel.ranks import Ranks
from trainer.private.modules import BatchNorm


class OrderedBuffers(Buffers):
    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        super().__init__(model, ranks)
        self._running: int | None = None
        self._results: list[tuple[int, list[Tensor]]] = []

    def begin_micro_batch(self, index: int) -> None:
        if self._running is not None:
            self._end_micro_batch()
        elif self._owners:  # the loop may have changed them since the step began
            self.remember()
        self._running = index

    def _end_micro_batch(self) -> None:
        index, self._running = self._running, None
        if not self._has_run:
            self._owners = self._find_owners()
        if index is None or not self._owners:
            return
        if not all(isinstance(owner, BatchNorm) for owner in self._owners) and (names := self._changed_beside_norms()):
            raise InputError(
                f"{listing(names, 3)} changes in the forward pass, so each micro-batch depends on the one before, and "
                "--same-bits cannot hold. Change it between steps, or drop the flag"
            )
        self._results.append((index, [flatten(self._floats), flatten(self._counters)]))
        self.keep_unless(True)

    def merge(self) -> Tensor | None:
        self._end_micro_batch()
        return super().merge()

    def _merge_processes(self) -> None:
        results, self._results = self._results, []
        if not (results and self._floats and self._counters):
            return
        indices = [index for own in self._ranks.gather([index for index, _ in results]) for index in own]
        floats, counters = (self._of_all(torch.stack([found[kind] for _, found in results])) for kind in (0, 1))
        in_order = [[floats[at], counters[at]] for at in sorted(range(len(indices)), key=indices.__getitem__)]
        chained = self._shares.chained(self._sizes(), self._kept, in_order)
        for flat, refs in zip(chained, (self._floats, self._counters), strict=True):
            unflatten(flat, refs)

    def _of_all(self, rows: Tensor) -> Tensor:
        if self._ranks.size == 1:
            return rows
        dist.all_gather(parts := [torch.empty_like(rows) for _ in range(self._ranks.size)], rows)
        return torch.cat(parts)
