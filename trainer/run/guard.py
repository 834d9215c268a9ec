"""Decides, the same on every process and without waiting for the device, whether a step may happen."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.backends.buffers import Buffers
from trainer.backends.replicated import Backend
from trainer.errors import InputError
from trainer.evaluate import as_vector
from trainer.run.ledger import Entry


class Guard:
    def __init__(self, backend: Backend) -> None:
        self._backend, accelerator = backend, backend.accelerator
        self._device, self._distributed = accelerator.device, accelerator.num_processes > 1
        self._buffers = Buffers(backend.model, accelerator.process_index, accelerator.num_processes)
        self._zero = torch.zeros((), device=self._device)
        self._names: list[str] = []
        self._sums: Tensor | None = None

    def add(self, sums: Mapping[str, Any]) -> None:
        self._names = self._names or sorted(sums, key=lambda name: (name != "loss", name))
        vector = as_vector(sums, self._names, self._device)
        self._sums = vector if self._sums is None else self._sums + vector

    def judge(self, reported_norm: Any) -> tuple[bool, Entry]:
        """Whether to call `optimizer.step`, and the step's entry for the ledger."""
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
        return self._backend.step_unless(bad), Entry(self._names, figures, self._backend.loss_scale())
