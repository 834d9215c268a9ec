"""Decides, the same on every process and without waiting for the device, whether a step may happen."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.backends.buffers import Buffers
from trainer.backends.replicated import Backend
from trainer.errors import InputError
from trainer.training.ledger import Entry
from trainer.training.sums import as_vector


class Guard:
    def __init__(self, backend: Backend) -> None:
        self._backend, accelerator = backend, backend.accelerator
        self._device, self._distributed = accelerator.device, accelerator.num_processes > 1
        self._buffers = Buffers(backend.model, accelerator.process_index, accelerator.num_processes)
        self._zero = torch.zeros((), device=self._device)
        self.names: list[str] = []
        self._sums: Tensor | None = None
        self._entry: Entry | None = None

    def add(self, sums: Mapping[str, Any]) -> None:
        self.names = self.names or sorted(sums, key=lambda name: (name != "loss", name))
        vector = as_vector(sums, self.names, self._device)
        self._sums = vector if self._sums is None else self._sums + vector

    def judge(self, reported_norm: Any) -> bool:
        """Whether to call `optimizer.step`."""
        sums, self._sums = self._sums, None
        if sums is None:
            raise InputError("the loop called run.guard without run.add(sums) for any micro-batch")
        if self._distributed:
            dist.all_reduce(sums)
        grad_norm, buffers = self._backend.grad_norm(reported_norm), self._buffers.merge()
        verdict = sums[0] + grad_norm if buffers is None else sums[0] + grad_norm + buffers
        bad = (verdict * 0).isnan()
        self._buffers.keep_unless(bad)
        figures = torch.cat([sums, torch.stack([grad_norm.float(), self._zero if buffers is None else buffers])])
        self._entry = Entry(self.names, figures, self._backend.loss_scale())
        return self._backend.step_unless(bad)

    def take_entry(self, step: int, count: int) -> Entry:
        entry, self._entry = self._entry, None
        if entry is None:
            raise InputError("the loop called run.advance without run.guard(grad_norm) in this step")
        entry.step, entry.count = step, count
        return entry
