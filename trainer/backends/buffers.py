"""Keeps a model's buffers, such as BatchNorm's statistics, equal on all processes and clear of bad steps."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def saved_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The buffers that belong in a state dict, by owner, since a module may rebind them."""
    return {
        f"{path}.{name}".lstrip("."): (module, name)
        for path, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


class Buffers:
    """Remembers the buffers as they were after the last good step. No method but the constructor waits for a GPU."""

    def __init__(self, model: nn.Module, rank: int, processes: int) -> None:
        self._rank, self._processes = rank, processes
        self._floats: list[tuple[nn.Module, str]] = []
        self._counters: list[tuple[nn.Module, str]] = []
        for module, name in saved_buffers(model).values():
            buffer = getattr(module, name)
            # A buffer that starts with infinities is a mask, not a statistic.
            if buffer.is_floating_point() and buffer.numel() and bool(buffer.isfinite().all()):
                self._floats.append((module, name))
            elif buffer.dtype == torch.int64:
                self._counters.append((module, name))
        self._kept = [_flatten(places) for places in (self._floats, self._counters)]

    def merge(self) -> Tensor | None:
        """Give every process the same buffers. The result is non-finite if any of them is."""
        if self._processes > 1 and (self._floats or self._counters):
            self._merge_processes()
        return (_flatten(self._floats) * 0).sum() if self._floats else None

    def keep_unless(self, bad: Tensor) -> None:
        for index, places in enumerate((self._floats, self._counters)):
            if places:
                self._kept[index] = torch.where(bad, self._kept[index], _flatten(places))
                _unflatten(self._kept[index], places)

    def _merge_processes(self) -> None:
        """Compute the statistics that one process would have after all the micro-batches in turn.

        A running mean is linear: a process that started at `old` holds `decay * old + own`, and those after it in the
        global batch would have decayed its `own` further. Other buffers are taken from the main process.
        """
        old_floats, old_counters = (
            dict(zip(places, kept.split([getattr(*place).numel() for place in places]), strict=True)) if places else {}
            for places, kept in zip((self._floats, self._counters), self._kept, strict=True)
        )
        first, later = self._rank == 0, self._processes - 1 - self._rank
        float_shares, counter_shares = [], []
        for (module, name), old in old_floats.items():
            new = getattr(module, name).reshape(-1).to(old.dtype)
            if _is_local_norm(module):
                seen = old_counters[module, "num_batches_tracked"]
                calls = getattr(module, "num_batches_tracked") - seen  # noqa: B009
                if module.momentum is None:  # a plain average over all batches so far
                    own = new * (seen + calls) - (0 if first else old * seen)
                    moved = own / (seen + calls * self._processes).clamp(min=1)
                else:
                    decay = (1 - getattr(module, "momentum")) ** calls.to(old.dtype)  # noqa: B009
                    moved = (new if first else new - decay * old) * decay**later
                float_shares.append(torch.where(calls > 0, moved, new * first))
            else:
                float_shares.append(new * first)
        for (module, name), old in old_counters.items():
            new = getattr(module, name).reshape(-1)
            counter_shares.append(new if first else (new - old) * _is_local_norm(module))
        for shares, places in ((float_shares, self._floats), (counter_shares, self._counters)):
            if places:
                dist.all_reduce(total := torch.cat(shares))
                _unflatten(total, places)


def _is_local_norm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and not isinstance(module, nn.SyncBatchNorm)


def _flatten(places: list[tuple[nn.Module, str]]) -> Tensor:
    return torch.cat([getattr(*place).detach().reshape(-1) for place in places]) if places else torch.empty(0)


@torch.no_grad()
def _unflatten(flat: Tensor, places: list[tuple[nn.Module, str]]) -> None:
    buffers = [getattr(*place) for place in places]
    parts = flat.split([buffer.numel() for buffer in buffers])
    torch._foreach_copy_(buffers, [part.view(buffer.shape) for part, buffer in zip(parts, buffers, strict=True)])
